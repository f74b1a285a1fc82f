"""From Debian 12 to 13 with mail flowing. `make test-debian-upgrade` runs this."""

import pytest

from tests.deb.machine import CHECKOUT, SETTINGS
from tests.deb.scene import new_machine, new_peer
from tests.deb.steps import DAEMONS, both_ways, follow, send_and_receive
from tests.deb.traffic import Traffic
from tests.lab import Lab

pytestmark = pytest.mark.usefixtures("journal_after_a_failure")

[FOR_12], [FOR_13] = (CHECKOUT.glob(f"dist/postfix-idmx_*+deb{n}_*.deb") for n in (12, 13))


@pytest.fixture
def lab():
    with Lab() as lab:
        yield lab


@pytest.fixture
def peer(lab):
    return new_peer(lab)


@pytest.fixture
def machine(lab, peer):
    """Debian 12, sending and receiving, with Debian 13 in apt's sources and in its cache."""
    machine = new_machine(lab)
    machine.give(FOR_12)
    send_and_receive(machine, peer)
    machine.sh("sed -i s/bookworm/trixie/ /etc/apt/sources.list")
    machine.give(FOR_13)
    machine.download("upgrade")
    machine.download("install", "systemd")
    machine.download("full-upgrade")
    machine.download("full-upgrade", FOR_13)
    return machine


def assert_debian_13_is_whole(machine):
    assert machine.sh("cat /etc/debian_version").startswith("13.")
    assert machine.sh("dpkg --audit") == ""


def assert_idmx_works(machine, peer):
    assert machine.sh("dpkg-query -W postfix-idmx").strip().endswith("+deb13")
    for daemon in DAEMONS:
        program = machine.sh(f"readlink /proc/{machine.unit(daemon, 'MainPID')}/exe")
        assert program.strip() == "/usr/bin/python3.13"
    assert both_ways(machine, peer) == {"IDMX"}
    machine.reboot()
    assert both_ways(machine, peer) == {"IDMX"}
    machine.sh("postfix-idmx doctor", show=True)


def test_by_the_install_page(machine, peer):
    with Traffic(machine, peer) as traffic:
        follow(machine, "Upgrade from Debian 12 to 13")
    assert_debian_13_is_whole(machine)
    traffic.assert_each_arrived_once()
    assert_idmx_works(machine, peer)


def test_without_the_new_package_ours_is_removed_and_can_come_back(machine, peer):
    with Traffic(machine, peer) as traffic:
        # On some hosts apt removes us between unpacking systemd and restarting it.
        with machine.systemctl_without("daemon-reexec", status=0):
            machine.sh("apt-get install systemd", show=True)
        assert machine.sh("systemctl --version").startswith("systemd 257")
        assert machine.sh("systemctl show --value -p Version").startswith("252")
        printed = machine.sh("apt-get full-upgrade", show=True)
        assert "Removing postfix-idmx" in printed
        assert_debian_13_is_whole(machine)
        assert "unix:idmx/" not in machine.sh(SETTINGS)
        assert machine.sh("find /etc/systemd/system -name 'postfix-idmx*'") == ""
        assert machine.sh("pgrep -a -f '[s]bin/postfix-idmx' || true") == ""
        machine.sh("systemctl stop postfix@-; systemctl restart postfix")
        [mail] = peer.wait_for_mail(machine.send("carol@b.test"))
        assert not mail.by_idmx
        follow(machine, "Install the package")
        assert "Made the key" not in follow(machine, "Send")
    traffic.assert_each_arrived_once()
    assert_idmx_works(machine, peer)

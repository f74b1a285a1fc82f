"""From each release, set up by its own install page, to this one."""

import pytest

from idmx_milter import __version__
from tests.deb.machine import CHECKOUT, SETTINGS, built_package
from tests.deb.scene import new_machine, new_peer
from tests.deb.steps import CONFIG, DAEMONS, arrival, follow, send_and_receive, wait_for_idmx
from tests.deb.traffic import Traffic
from tests.lab import Lab, answers, wait_for

pytestmark = pytest.mark.usefixtures("journal_after_a_failure")

RELEASES = {"0.1.0": "1deeaac", "0.2.0": "a4cc29f"}
OPERATORS_FILES = f"cat {CONFIG} /etc/postfix-idmx/keys/*"
OLD_FILES = (
    "find /var/lib/postfix-idmx /var/spool/postfix/idmx"
    " -name '*.lmdb*' -o -name 'policy*' -o -name lane"
)


@pytest.fixture
def lab():
    with Lab() as lab:
        yield lab


@pytest.fixture
def peer(lab):
    return new_peer(lab)


@pytest.fixture
def machine(lab, peer):
    return new_machine(lab)


def install(version, machine, peer):
    released = CHECKOUT / "build" / "released" / RELEASES[version]
    machine.give(*released.glob("dist/*.deb"))
    send_and_receive(machine, peer, released)
    assert version in machine.sh("postfix-idmx --version")
    machine.give(built_package())


def hold(machine, receiver):
    machine.sh(f"postfix-idmx discover {receiver.domain}")
    tag = machine.send(f"bob@{receiver.domain}", by="sendmail")
    wait_for(lambda: receiver.posts_of(tag), "the first attempt")
    return tag


@pytest.mark.parametrize("version", RELEASES)
def test_an_upgrade_with_mail_queued_and_flowing(lab, machine, peer, version):
    install(version, machine, peer)
    files = machine.sh(OPERATORS_FILES)
    mx = lab.host("mx.test", catch_all=True)
    unsure = lab.receiver("unsure.test", answers.hang_up, mx=mx)
    busy = lab.receiver("busy.test", answers.problem(429, "rate_limited"), mx=mx)
    held = {receiver: hold(machine, receiver) for receiver in (unsure, busy)}
    # This one has no key, so it has fallen back, and waits for the MX.
    down = lab.host("c.test", receives=True)
    machine.sh("postfix-idmx discover c.test")
    down.stop_postfix()
    machine.sh("echo Subject: unsigned | sendmail -f carol@elsewhere.test dave@c.test")
    machine.wait_for_deferral("dave@c.test")

    with Traffic(machine, peer, flushing=True) as traffic:
        assert "wired and reloaded" in follow(machine, "Upgrade")
        wait_for_idmx(machine, peer)

    for daemon in DAEMONS:
        process = machine.unit(daemon, "MainPID")
        assert f"{daemon}[{process}]: started, version {__version__}" in machine.log()
    assert machine.sh(OPERATORS_FILES) == files
    assert "need no change" in machine.sh("postfix-idmx setup --dry-run")
    assert machine.sh(OLD_FILES) == ""
    assert machine.sh("systemctl list-units --all --no-legend 'idmx-state*' '*stand-in*'") == ""

    down.start_postfix()
    unsure.answers = busy.answers = [answers.accept]
    traffic.assert_each_arrived_once()
    traffic.assert_none_was_refused()
    assert mx.mail() == []
    for receiver, tag in held.items():
        assert len({(post.key, bytes(post.body)) for post in receiver.posts_of(tag)}) == 1
    assert "status=bounced" not in machine.log()
    down.drain()
    assert [mail.by_idmx for mail in down.mail("Subject: unsigned")] == [False]

    machine.sh("apt-get purge postfix-idmx")
    assert machine.sh(SETTINGS) == machine.stock_settings


@pytest.mark.parametrize(
    "obstacle",
    ["rm /etc/postfix/idmx-setup.json", f"echo mistyped >>{CONFIG}"],
    ids=["wired by hand", "a broken configuration"],
)
def test_a_host_that_cannot_be_rewired_sends_by_smtp(machine, peer, obstacle):
    install("0.2.0", machine, peer)
    wiring = machine.sh(f"cp -p {CONFIG} saved.toml; {obstacle}; {SETTINGS}")
    with Traffic(machine, peer, flushing=True) as traffic:
        assert "which is now empty" in machine.sh("apt install ./*.deb", show=True)
        assert machine.sh(SETTINGS) == wiring
        machine.sh("apt-get autoremove; postfix reload")
        assert "lmdb" in machine.sh("postconf -m")
        assert arrival(machine, peer, "carol@b.test") == "SMTP"
        machine.sh(f"cp -p saved.toml {CONFIG}; postfix-idmx setup")
        wait_for_idmx(machine, peer)
    traffic.assert_each_arrived_once()
    traffic.assert_none_was_refused()
    assert machine.sh(OLD_FILES) == ""


def test_a_purge_keeps_the_tables_that_postfix_still_names(machine, peer):
    install("0.2.0", machine, peer)
    tables = machine.sh("postconf -h transport_maps").strip()
    machine.sh("rm /etc/postfix/idmx-setup.json; apt install ./*.deb")
    machine.sh("tar -c /var/lib/postfix-idmx/*.lmdb /var/spool/postfix/idmx/*.lmdb -f old")
    machine.sh(f"apt-get remove postfix-idmx; tar -xC / -f old; postconf 'transport_maps={tables}'")
    assert machine.sh("apt-get purge postfix-idmx; postfix reload").count("Keeping") == 2
    assert arrival(machine, peer, "carol@b.test") == "SMTP"

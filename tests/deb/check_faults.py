"""Our daemons and files fail under systemd, in their sandboxes. Nobody steps in."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.deb.steps import DAEMONS, arrival, send_and_receive, wait_for_idmx
from tests.lab import wait_for

pytestmark = pytest.mark.usefixtures("journal_after_a_failure")

STATE = "/var/lib/postfix-idmx"
SOCKETS = "/var/spool/postfix/idmx /var/spool/postfix/idmx-in"
DATABASES = ("outbound/ledger.sqlite", "outbound/discovery.sqlite", "inbound/idempotency.sqlite")
WIPES = {
    "its content": f"rm -rf {STATE}/*",
    "itself": f"rm -rf {STATE}",
    "itself, made anew": f"rm -rf {STATE}; mkdir {STATE}",
}
STAND_INS = "systemctl list-units --no-legend 'postfix-idmx-stand-in@*'"


@pytest.fixture(scope="module", autouse=True)
def installed(machine, peer):
    send_and_receive(machine, peer)


@pytest.fixture(autouse=True)
def idmx_comes_back_and_nothing_was_refused(installed, machine, peer):
    yield
    wait_for_idmx(machine, peer)
    assert machine.refusals() == []


def assert_smtp_flows(machine, peer):
    # Postfix reuses the route of the last address.
    assert arrival(machine, peer, "carol@b.test", by="sendmail") == "SMTP"
    assert arrival(machine, peer, "dave@b.test") == "SMTP"
    machine.wait_for_mail(machine.send("alice@example.org", by="stranger"))


@pytest.mark.parametrize("wipe", WIPES)
def test_the_state_directory_is_made_again(machine, wipe):
    machine.sh(WIPES[wipe])
    machine.wait_for_mail(machine.send("alice@example.org", by="stranger"))
    for name in DATABASES:
        wait_for(machine.path(f"{STATE}/{name}").exists, name, 60)


def test_all_our_files_in_var_are_lost(machine, peer):
    machine.sh(f"systemctl stop 'postfix-idmx-*'; rm -rf {STATE} {SOCKETS}")
    assert_smtp_flows(machine, peer)
    machine.reboot()
    assert [machine.unit(daemon, "NRestarts") for daemon in DAEMONS] == ["0"] * 3


def test_a_boot_with_the_state_disk_read_only(machine, peer):
    machine.write("/etc/fstab", f"{STATE} {STATE} none bind,ro 0 0\n")
    machine.reboot()
    assert_smtp_flows(machine, peer)
    wait_for(lambda: int(machine.unit("milter", "NRestarts")) > 1, "more tries")
    assert machine.unit("milter", "ExecMainPID") == "0"  # each ends before Python has started
    assert "Read-only file system" in machine.sh("journalctl -b -u postfix-idmx-milter")
    machine.sh(f": >/etc/fstab; mount -o remount,bind,rw {STATE}")


def test_restarts_of_the_policy_daemon_leave_no_gap(machine, peer):
    before, tags = machine.unit("policy", "MainPID"), []
    with ThreadPoolExecutor() as pool:
        restarts = pool.submit(machine.sh, "systemctl restart postfix-idmx-policy;" * 3)
        for user in itertools.islice(itertools.cycle(("bob", "carol")), 2000):
            tags.append(machine.send(f"{user}@b.test", by="sendmail"))
            if restarts.done():
                break
    restarts.result()
    assert machine.unit("policy", "MainPID") not in (before, "0")
    assert {mail.by_idmx for tag in tags for mail in peer.wait_for_mail(tag)} == {True}
    wait_for(lambda: not machine.sh(STAND_INS), "the stand-ins to end")
    sandbox = "systemctl show -p Type -p Restart -p ProtectSystem postfix-idmx-stand-in@once"
    assert set(machine.sh(sandbox).split()) == {"Type=notify", "Restart=no", "ProtectSystem=strict"}


def test_nothing_stands_in_for_a_policy_daemon_that_is_stopped(machine, peer):
    machine.sh("systemctl stop postfix-idmx-policy")
    assert machine.sh(STAND_INS) == ""
    assert_smtp_flows(machine, peer)
    machine.sh("systemctl start postfix-idmx-policy")


@pytest.mark.parametrize("daemon", ["policy", "milter"])
def test_a_frozen_daemon_ends_itself_and_is_replaced(machine, daemon):
    frozen = machine.unit(daemon, "MainPID")
    machine.sh(f"systemctl kill --kill-who=main --signal=STOP postfix-idmx-{daemon}")
    machine.wait_for_mail(machine.send("alice@example.org", by="stranger"))
    wait_for(lambda: machine.unit(daemon, "MainPID") not in (frozen, "0"), "a new daemon")


def test_without_the_milter_new_mail_goes_by_smtp(machine, peer):
    warnings = machine.log().count(warning := "the milter is not running")
    machine.sh("systemctl stop postfix-idmx-milter")
    wait_for(lambda: machine.log().count(warning) > warnings, "the routes to end", 40)
    assert_smtp_flows(machine, peer)
    machine.sh("systemctl start postfix-idmx-milter")

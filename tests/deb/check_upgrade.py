"""From the last release, set up by its own install page, to this one."""

import pytest

from idmx_milter import __version__
from tests.deb.machine import CHECKOUT, SETTINGS, built_package
from tests.deb.steps import CONFIG, DAEMONS, both_ways, follow, send_and_receive
from tests.deb.traffic import Traffic
from tests.lab import wait_for

pytestmark = pytest.mark.usefixtures("journal_after_a_failure")

RELEASED = CHECKOUT / "build" / "released"
OPERATORS_FILES = f"cat {CONFIG} /etc/postfix-idmx/keys/*"


def test_an_upgrade_with_mail_queued_and_flowing(lab, machine, peer):
    machine.give(*RELEASED.glob("dist/*.deb"))
    send_and_receive(machine, peer, RELEASED)
    assert __version__ not in machine.sh("postfix-idmx --version")
    files = machine.sh(OPERATORS_FILES)

    # One message waits for the endpoint. The other has no key, and waits for the MX.
    down = lab.host("c.test", receives=True)
    machine.sh("postfix-idmx discover c.test")
    down.bridge.stop()
    down.stop_postfix()
    waiting = machine.send("carol@c.test")
    machine.wait_for_deferral("carol@c.test")
    machine.sh("echo Subject: unsigned | sendmail -f carol@elsewhere.test dave@c.test")
    machine.wait_for_deferral("dave@c.test")

    machine.give(built_package())
    with Traffic(machine, peer) as traffic:
        assert "Unpacking postfix-idmx" in follow(machine, "Upgrade")
        assert both_ways(machine, peer) == {"IDMX"}

    for daemon in DAEMONS:
        process = machine.unit(daemon, "MainPID")
        assert f"{daemon}[{process}]: started, version {__version__}" in machine.log()
    assert machine.sh(OPERATORS_FILES) == files
    assert "need no change" in machine.sh("postfix-idmx setup --dry-run")

    down.start_postfix()
    down.bridge.start()
    # Nobody flushes the queue, so this is the new milter keeping the old one's schedule.
    wait_for(lambda: down.mail(waiting), "the retry", 200)
    traffic.assert_each_arrived_once()
    down.drain()
    assert [mail.by_idmx for mail in down.mail(waiting)] == [True]
    assert [mail.by_idmx for mail in down.mail("Subject: unsigned")] == [False]

    machine.sh("apt-get purge postfix-idmx")
    assert machine.sh(SETTINGS) == machine.stock_settings

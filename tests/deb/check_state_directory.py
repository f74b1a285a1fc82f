"""The state directory is wiped under the daemons, in their sandboxes. Nobody steps in."""

import pytest

from tests.deb.steps import DAEMONS, both_ways, send_and_receive
from tests.lab import wait_for

pytestmark = pytest.mark.usefixtures("journal_after_a_failure")

STATE = "/var/lib/postfix-idmx"
FILES = (
    *("routes.lmdb", "outbound/ledger.sqlite", "outbound/border.json"),
    *("inbound/idempotency.sqlite", "inbound/bridge.lock"),
)
WIPES = {
    "a cut table": f"truncate -s 8192 {STATE}/routes.lmdb",
    "a table of root's": f"touch {STATE}/empty; mv {STATE}/empty {STATE}/routes.lmdb",
    "its content": f"rm -rf {STATE}/*",
    "itself": f"rm -rf {STATE}",
    "itself, made anew": f"rm -rf {STATE}; mkdir {STATE}",
}


@pytest.fixture(scope="module", autouse=True)
def installed(machine, peer):
    send_and_receive(machine, peer)


def wait_until_mended(machine):
    for name in FILES:
        wait_for(machine.path(f"{STATE}/{name}").exists, name)


@pytest.mark.parametrize("wipe", WIPES)
def test_running_daemons_mend_it(machine, peer, wipe):
    processes = [machine.unit(daemon, "MainPID") for daemon in DAEMONS]
    reloads = machine.log().count("reload -- version")
    pause = " ".join(processes)  # or rm would race with the repair
    machine.sh(f"kill -STOP {pause}; {WIPES[wipe]}; kill -CONT {pause}")
    wait_for(lambda: machine.log().count("reload -- version") > reloads, "Postfix's reload")
    wait_until_mended(machine)
    assert "b.test" in machine.sh(f"postmap -s lmdb:{STATE}/routes")
    assert both_ways(machine, peer) == {"IDMX"}
    assert [machine.unit(daemon, "MainPID") for daemon in DAEMONS] == processes


def test_daemons_that_start_mend_it(machine):
    units = "postfix-idmx-milter postfix-idmx-policy"
    machine.sh(f"systemctl stop {units}; rm -rf {STATE}; systemctl start {units}")
    wait_until_mended(machine)
    machine.wait_for_mail(machine.send("alice@example.org"))

"""Each kind of fault, on the draft's schedule. Twenty minutes pass on the milter's clock."""

import time
from types import SimpleNamespace

import pytest

from tests.lab import wait_for
from tests.lab.answers import accept, problem
from tests.lab.clock import REAL_SCHEDULE, Clock
from tests.lab.namespace import run

# The first attempt, and those after 1, 3, 7 and 15 minutes, each wait up to a fifth shorter.
MOST_ATTEMPTS = 5
SHARING = 10


def fill(disk):
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(8 << 20))


@pytest.fixture(scope="module")
def later(lab, mx):
    clock = Clock(lab)
    options = {"sends": True, "command": clock.command, "config": REAL_SCHEDULE}
    sender, cramped = lab.host("a.test", **options), lab.host("full.test", start=False, **options)
    cramped.state_dir.mkdir()
    run("mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", cramped.state_dir)
    cramped.start()
    failing = lab.receiver("one.test", problem(503, "temporary_failure"), mx=mx)
    lab.dns.set("_idmx.two.test", "SVCB", f"1 {failing.name}.")
    throttling = lab.receiver("slow.test", problem(429, "rate_limited", {"server": b"\xfc"}))
    lab.receiver("moved.test", up=False)
    lab.receiver("roomy.test")
    sender.cli("discover", "one.test", "two.test", "slow.test", "moved.test")
    cramped.cli("discover", "roomy.test")

    addresses = [f"user{n}@{('one', 'two')[n % 2]}.test" for n in range(SHARING)]
    for address in (addresses := [*addresses, "bob@slow.test", "bob@moved.test"]):
        sender.send(address)
    for address in addresses:
        sender.wait_for_deferral(address)
    relay = f"smtp:[{lab.new_address()}]"
    sender.postconf(transport_maps=f"inline:{{moved.test={relay}}}, $idmx_routes")
    sender.reload_postfix()
    fill(cramped.state_dir)
    cramped.send("large@roomy.test", (b"x" * 998 + b"\r\n") * 600)
    cramped.send([f"small{n}@roomy.test" for n in range(600)])  # more than its free pages take
    cramped.wait_for_deferral("large@roomy.test", "No space left")
    cramped.wait_for_deferral("small99@roomy.test", "disk is full")

    for _ in range(40):
        clock.advance(30)
        time.sleep(0.25)
    return SimpleNamespace(**locals())


def attempts(host, address):
    return len(host.log_lines(f"to=<{address}>", "status="))


def test_one_message_tries_an_endpoint_that_is_down(later):
    """If each kept the schedule, there would be fifty. A second tries if the first is late."""
    assert SHARING < len(later.failing.posts) < SHARING + 2 * MOST_ATTEMPTS


def test_a_throttle_with_a_header_that_is_not_ascii(later):
    assert 1 < len(later.throttling.posts) <= MOST_ATTEMPTS
    assert later.sender.log_lines("bob@slow.test", "rate_limited")


@pytest.mark.parametrize("address", ["large@roomy.test", "small99@roomy.test"])
def test_a_full_disk(later, address):
    assert 1 < attempts(later.cramped, address) <= MOST_ATTEMPTS + 1  # once after the start


def test_mail_that_has_gone_to_a_dead_relay_is_left_to_postfix(later):
    assert 1 < attempts(later.sender, "bob@moved.test") <= MOST_ATTEMPTS
    assert later.sender.log_lines("Postfix now takes another route")


def test_all_mail_leaves_when_the_faults_end(later):
    later.failing.answers = [accept]
    (later.cramped.state_dir / "filler").unlink()
    later.clock.advance(20 * 60)
    later.cramped.drain()
    wait_for(lambda: len(later.sender.log_lines("to=<user", "accepted over IDMX")) == SHARING)
    assert "Traceback" not in later.sender.milter.output() + later.cramped.milter.output()

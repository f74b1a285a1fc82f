"""A tiny soak, and proof that its accounting can fail."""

import contextlib

import pytest

from tools.soak import upkeep
from tools.soak.accounts import BOUNCED, LOST, REFUSED
from tools.soak.evidence import SMTP
from tools.soak.faults import DISCOVERY, EMPTIED, LEDGER, MILTER_DEAD, SLOW_DNS
from tools.soak.run import Soak

LEFT_OUT = (
    LEDGER,
    DISCOVERY,
    EMPTIED,
    MILTER_DEAD,
    SLOW_DNS,
)  # they take longer than this whole run


@pytest.fixture(scope="module")
def soak(lab):
    soak = Soak(lab, count=120, seed=1, rate=40, blackout=1, time_scale=0.2, without=LEFT_OUT)
    soak.run()
    return soak


@pytest.fixture
def delivered(soak):
    """A file in the mailbox of the host without IDMX, which is its recipient's only copy."""
    special = [to.encode() for to, _, _ in soak.accounts().duplicates]
    special += [to.encode() for _, to in soak.due_without_us]
    for file in (soak.scene.legacy.maildir / "box" / "new").iterdir():
        content = file.read_bytes()
        if not any(to in content for to in special):
            break
    yield file
    file.write_bytes(content)


@contextlib.contextmanager
def extra_file(path, content):
    path.write_bytes(content)
    try:
        yield
    finally:
        path.unlink()


def test_every_recipient_is_accounted_for(soak):
    accounts = soak.accounts()
    assert accounts.problems == []
    assert accounts.fates.total() == sum(len(message.recipients) for message in soak.messages)
    assert accounts.fates[f"delivered by {SMTP}"]
    assert any("IDMX" in fate for fate in accounts.fates)
    assert accounts.fates[BOUNCED] + accounts.fates[REFUSED]
    assert {fault.kind for fault in soak.faults.record} == set(soak.faults.kinds) - set(LEFT_OUT)
    assert soak.due_without_us
    assert f"        0  {LOST}" in soak.report(accounts)


def test_a_missing_message_is_found(soak, delivered):
    delivered.unlink()
    [problem] = soak.accounts().problems
    assert ": lost;" in problem


def test_a_changed_body_is_found(soak, delivered):
    delivered.write_bytes(delivered.read_bytes()[:-2])
    [problem] = soak.accounts().problems
    assert "the body differs" in problem


def test_a_copied_message_is_found(soak, delivered):
    with extra_file(delivered.with_name("copy"), delivered.read_bytes()):
        [problem] = soak.accounts().problems
    assert "unexplained duplicate" in problem


def test_a_leftover_file_is_found(soak):
    with extra_file(soak.scene.sender.state_dir / "outbound" / "tmpfile", b""):
        [problem] = soak.accounts().problems
    assert "leftover file" in problem


def test_growth_is_found():
    before, after = {"bridge": upkeep.Usage(20, 50 << 20)}, {"bridge": upkeep.Usage(30, 70 << 20)}
    found = list(upkeep.growth(before, after))
    assert found == ["bridge: 10 more descriptors", "bridge: 20 MiB more memory"]

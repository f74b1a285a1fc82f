"""Where our account may not list or flush the queue, it does without."""

import pytest

from tests.lab import wait_for
from tests.lab.answers import accept, problem
from tests.lab.stacks.lab import StackLab


@pytest.fixture(scope="module")
def lab():
    with StackLab() as lab:
        yield lab


def test_idmx_works_and_each_refusal_is_logged_once(lab):
    sender = lab.host("a.test", sends=True, main={"authorized_mailq_users": "!postfix-idmx"})
    busy = problem(503, "temporary_failure")
    receiver = lab.receiver("b.test", busy, busy, busy, accept, busy, accept)
    sender.send("bob@b.test")
    sender.drain()
    assert len(receiver.posts) == 4
    assert len(sender.log_lines("doing without", "not allowed to view")) == 1
    sender.postconf(authorized_flush_users="")
    sender.send("carol@b.test")
    sender.wait_for_log("doing without", "not allowed to flush")
    sender.wait_for_deferral("carol@b.test")
    sender.tool("postqueue", "-f")
    wait_for(lambda: sender.log_lines("carol@b.test", "accepted over IDMX"))
    assert len(sender.log_lines("doing without", "not allowed to flush")) == 1

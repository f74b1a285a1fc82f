"""The soak finds clients and other mail that our faults have harmed."""

from types import SimpleNamespace

import pytest

from tools.soak import bystanders, faults
from tools.soak.logs import moment
from tools.soak.messages import Attempt, Message

STAMP = "Jan 01 00:00:00"
NOW = moment(STAMP)
OURS = [faults.Fault(kind, NOW - 5, NOW - 4, NOW + 5) for kind in (*faults.KILLS, *faults.DAMAGE)]


def stop(since=NOW):
    return faults.Fault(faults.SENDING_POSTFIX, since, since, since + 2)


@pytest.mark.parametrize(
    ("record", "found"), [(OURS, True), ([stop(NOW - 9)], True), ([stop()], False)]
)
def test_only_a_stop_of_postfix_excuses_a_failed_try(record, found):
    attempts = [Attempt("451 4.3.0", NOW, NOW + 1), Attempt("250", NOW + 3, NOW + 4)]
    assert any(bystanders.refused_clients([Message(0, [], attempts=attempts)], record)) == found


@pytest.mark.parametrize(
    ("domain", "reason", "record", "found"),
    [
        ("legacy.test", "address resolver failure", OURS, True),
        ("steady.test", "address resolver failure", OURS, True),
        ("steady.test", "host mx.steady.test[::1] said: 451 4.3.5 Server problem", OURS, True),
        ("legacy.test", "connect to mx[idmx/to/legacy.test]: Connection refused", [stop()], True),
        ("steady.test", "connect to mx[idmx/to/steady.test]: Connection refused", OURS, False),
        ("legacy.test", "Name service error for name=legacy.test", [], False),
        ("legacy.test", "mail transport unavailable", [stop()], False),
        ("legacy.test", "mail transport unavailable", [stop(NOW - 9)], True),
    ],
)
def test_other_mail_may_not_wait_for_us(domain, reason, record, found):
    line = f"{STAMP} mx postfix/error[1]: A1: to=<bob@{domain}>, status=deferred ({reason})\n"
    assert any(bystanders.deferred_others(line, record)) == found


@pytest.mark.parametrize(("written", "found"), [([150], False), ([201], True), ([], True)])
def test_mail_that_waits_for_our_return_is_found(written, found):
    recipients = ["a@steady.test", "b@flapping.test"]
    messages = [Message(at, recipients, attempts=[Attempt("250", at)]) for at in (99, 101)]
    due = list(bystanders.sure_recipients(messages, since=100))
    assert due == [(101, "a@steady.test")]
    copies = {due[0]: [SimpleNamespace(written=at) for at in written]}
    assert any(bystanders.held_up(due, copies, until=200)) == found

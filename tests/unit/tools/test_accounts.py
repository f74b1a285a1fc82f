"""The soak's accounting finds each kind of wrong fate, from mail as it lies in a mailbox."""

import hashlib
from dataclasses import replace

import pytest

from tests.lab import Mail
from tools.soak import evidence
from tools.soak.accounts import settle, stood_aside
from tools.soak.messages import FORGED, RESENT, Attempt, Message, plan_messages
from tools.soak.old_mail import OldMessage
from tools.soak.windows import Witnesses

TO, BODY = "new0-0@steady.test", b"Hello.\n"
SENT = Message(0, [TO], attempts=[Attempt("250")], digest=hashlib.sha256(BODY).digest())


def received(words, queue_id):
    return f"Received: {words} id {queue_id};\n\tFri,  1 Jan 2027 07:00:00 +0000\n"


ORIGIN = received("from client.test\n\tby mx.sender.test (Postfix) with ESMTP", "S1")
REQUEUE = received("by mx.sender.test (Postfix, from userid 100)", "S2")
POST = received("from sender.test by idmx.steady.test with IDMX", "k1")
HAND_OVER = received("from idmx-fallback (localhost) by mx.sender.test with ESMTP", "F1")
ARRIVAL = received("from mx.sender.test by mx.steady.test with ESMTP", "R1")
BY_IDMX, BY_FALLBACK = ARRIVAL + POST + ORIGIN, ARRIVAL + HAND_OVER + ORIGIN


def copy(hops, number=0, old="", body=BODY):
    mark = f"X-Submission: {number} 0 {old.count('Received:')}\n\n"
    return evidence.read_copy(Mail((hops + old + mark).encode() + body), 0)


def problems(messages, *arrived):
    copies = {}
    for number, each in arrived:
        copies.setdefault((number, TO), []).append(each)
    return " ".join(settle(messages, copies, Witnesses([], set(), set(), {})).problems)


def test_one_whole_copy_is_no_problem():
    assert problems([SENT], copy(BY_IDMX)) == ""


@pytest.mark.parametrize(
    ("message", "arrived", "words"),
    [
        (SENT, [], "lost"),
        (SENT, [copy(BY_IDMX, body=b"Hello\n")], "the body differs"),
        (SENT, [copy(BY_IDMX), copy(BY_IDMX)], "unexplained duplicate"),
        (SENT, [copy(BY_IDMX), copy(BY_IDMX, number=7)], "got message 7, which was not for it"),
        (SENT, [(0, replace(copy(BY_IDMX)[1], path=evidence.BOUNCE))], "although it exists"),
        (replace(SENT, refused=True), [copy(BY_IDMX)], "refused, and yet delivered"),
        (replace(SENT, kind=FORGED), [copy(BY_IDMX, old=ORIGIN)], "signed, although a stranger"),
    ],
)
def test_a_wrong_fate_is_found(message, arrived, words):
    assert words in problems([message], *arrived)


def test_a_forgery_is_judged_by_its_own_hops_and_not_by_those_it_copied():
    assert problems([replace(SENT, kind=FORGED)], copy(BY_FALLBACK, old=BY_IDMX)) == ""


def test_a_message_that_is_sent_twice_must_arrive_twice():
    twins, old = [SENT, replace(SENT, number=1)], REQUEUE + ORIGIN
    assert problems(twins, copy(BY_IDMX, 0, old), copy(BY_IDMX, 1, old)) == ""
    assert "lost" in problems(twins, copy(BY_IDMX, 0, old))


def test_only_its_own_requeue_counts():
    assert copy(ARRIVAL + POST + REQUEUE + ORIGIN)[1].requeues
    assert not copy(BY_IDMX, old=REQUEUE + ORIGIN)[1].requeues


@pytest.mark.parametrize(("hops", "found"), [(BY_FALLBACK, True), (BY_IDMX, False)])
def test_sending_everything_by_smtp_does_not_pass(hops, found):
    assert any(stood_aside([SENT] * 200, {(0, TO): [copy(hops)[1]]})) == found


def test_an_old_message_can_lose_the_receivers_fields():
    old = OldMessage((ARRIVAL + POST + REQUEUE + ORIGIN).encode(), BODY, was_requeued=True)
    assert old.as_it_left_us().head.decode() == REQUEUE + ORIGIN


def test_the_plan_has_every_kind_of_message():
    plan = plan_messages(1, 5000)
    assert [message.number for message in plan] == list(range(5000))
    assert any(message.pause > 60 for message in plan)
    assert {m.copies_old_mail for m in plan if m.kind == FORGED} == {True, False}
    assert {"", "list-bounces@sender.test"} < {m.sender for m in plan if m.kind == FORGED}
    twins = [(m, m.twin) for m in plan if m.kind == RESENT and m.twin]
    assert {first.recipients == twin.recipients for first, twin in twins} == {True, False}

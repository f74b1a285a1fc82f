"""Every transition of a recipient, and every choice of `plan`."""

import typing

import pytest

from idmx_milter.outbound.delivery import events as e
from idmx_milter.outbound.delivery.machine import (
    Facts,
    Fail,
    GiveUp,
    HandOver,
    Post,
    Wait,
    apply,
    plan,
)
from idmx_milter.outbound.delivery.state import Delivery, Request, State
from idmx_milter.protocol.body import Framing
from idmx_milter.protocol.outcome import Kind, Outcome
from idmx_milter.protocol.schedule import Schedule

BOB, CAROL, NOW = "bob@b.test", "carol@b.test", 1_800_000_000
HOUR, DAY = 3600, 86_400
USUAL = Schedule()
PEER = ("one.b.test", 443, "192.0.2.1")


def at(now=NOW):
    return e.Timing(USUAL, now, now, 0.5)


def attempted(kind, now=NOW, retry_after=0, names=(BOB,)):
    return e.Attempted(dict.fromkeys(names, Outcome(kind, "4.0.0", "said", retry_after)), at(now))


def opened(*names):
    return e.RequestOpened(Request("k", Framing("b", b"{}"), names), b"Subject: x\r\n\r\n", NOW)


def after(*events, names=(BOB,)):
    delivery = Delivery(b"", "b.test", "", (0, 0), "token")
    for event in (e.Brought(names, "Q1", NOW), *events):
        delivery = apply(delivery, event)
    return delivery


def reported(delivery):
    return apply(delivery, e.Reported(delivery.recipients, "Q1"))


POSTING, NOT_TAKEN = e.Posting("k", "one.b.test", PEER), e.NotTaken("k")
POSTED = [opened(BOB), POSTING]
STARTS = {
    "new": [],
    "unreached": [attempted(Kind.UNREACHABLE)],
    "open": [*POSTED, NOT_TAKEN, attempted(Kind.UNREACHABLE)],
    "throttled": [*POSTED, NOT_TAKEN, attempted(Kind.UNSETTLED)],
    "deferred": [*POSTED, attempted(Kind.DEFERRED)],
    "posting": POSTED,
    "in doubt": [*POSTED, attempted(Kind.UNREACHABLE)],
    "posting again": [*POSTED, attempted(Kind.UNREACHABLE), POSTING],
    "accepted": [*POSTED, attempted(Kind.ACCEPTED)],
    "rejected": [*POSTED, attempted(Kind.REJECTED)],
    "to smtp": [e.LeftToSmtp([BOB], "why")],
    "handed over": [e.LeftToSmtp([BOB], "why"), e.HandedOver([BOB], "Q2")],
}
PENDING_STARTS = list(STARTS)[:8]
FINAL_STARTS = ["accepted", "rejected", "handed over"]
ON_RECIPIENTS = {
    "accepted": attempted(Kind.ACCEPTED),
    "rejected": attempted(Kind.REJECTED),
    "no version": attempted(Kind.NOT_IDMX),
    "deferred": attempted(Kind.DEFERRED),
    "unsettled": attempted(Kind.UNSETTLED),
    "unreachable": attempted(Kind.UNREACHABLE),
    "not attempted": e.NotAttempted([BOB], "4.4.5", "no slot", at()),
    "expired": e.Expired([BOB]),
    "left to smtp": e.LeftToSmtp([BOB], "why"),
    "handed over": e.HandedOver([BOB], "Q2"),
    "hand-over failed": e.HandOverFailed([BOB], "451", at()),
}
KEPT, ENDED = "the request is kept", "the request ends"
# The event; then the state, the request and the failures that it adds.
FROM_PENDING = [
    ("accepted", State.ACCEPTED, ENDED, 0),
    ("rejected", State.REJECTED, ENDED, 0),
    ("no version", State.TO_SMTP, ENDED, 0),
    ("deferred", State.PENDING, ENDED, 1),
    ("unsettled", State.PENDING, KEPT, 1),
    ("unreachable", State.PENDING, KEPT, 1),
    ("not attempted", State.PENDING, KEPT, 0),
    ("expired", State.REJECTED, ENDED, 0),
    ("left to smtp", State.TO_SMTP, ENDED, 0),
    ("handed over", State.PENDING, KEPT, 0),
    ("hand-over failed", State.PENDING, KEPT, 0),
]


def failures(delivery):
    history = delivery.recipients[BOB].history
    return history.failures if history else 0


def test_the_tables_cover_every_event():
    others = {
        e.Brought,
        e.Assessed,
        e.RequestOpened,
        e.Posting,
        e.NotTaken,
        e.Reported,
        e.FoundInQueue,
        e.LeftQueue,
    }
    assert {*map(type, ON_RECIPIENTS.values()), *others} == set(typing.get_args(e.Event))
    assert [row[0] for row in FROM_PENDING] == list(ON_RECIPIENTS)


@pytest.mark.parametrize("start", PENDING_STARTS)
@pytest.mark.parametrize(("event", "state", "fate", "more"), FROM_PENDING)
def test_from_pending(start, event, state, fate, more):
    old = after(*STARTS[start])
    new = apply(old, ON_RECIPIENTS[event])
    assert new.recipients[BOB].state is state
    assert (new.requests, new.head) == ((old.requests, old.head) if fate == KEPT else ({}, None))
    assert failures(new) == failures(old) + more
    assert old == after(*STARTS[start])


@pytest.mark.parametrize("event", ON_RECIPIENTS)
def test_from_to_smtp_there_is_no_way_back(event):
    new = apply(after(*STARTS["to smtp"]), ON_RECIPIENTS[event])
    expected = State.HANDED_OVER if event == "handed over" else State.TO_SMTP
    assert (new.recipients[BOB].state, failures(new)) == (expected, 0)
    assert "why" in new.recipients[BOB].text


@pytest.mark.parametrize("start", FINAL_STARTS)
@pytest.mark.parametrize("event", ON_RECIPIENTS)
def test_a_final_state_stays(start, event):
    old = after(*STARTS[start])
    assert apply(old, ON_RECIPIENTS[event]) == old


@pytest.mark.parametrize(
    ("start", "event", "in_doubt_at"),
    [
        ("open", POSTING, "one.b.test"),
        ("open", e.Posting("k", "two.b.test", PEER), "two.b.test"),
        ("posting", NOT_TAKEN, None),
        ("in doubt", POSTING, "one.b.test"),
        ("posting again", NOT_TAKEN, "one.b.test"),
    ],
)
def test_doubt(start, event, in_doubt_at):
    assert after(*STARTS[start], event).in_doubt_at(BOB) == in_doubt_at


@pytest.mark.parametrize(
    ("start", "event"),
    [
        ("in doubt", e.Posting("k", "two.b.test", PEER)),
        *((start, opened(BOB)) for start in ("open", "in doubt", "to smtp", *FINAL_STARTS)),
    ],
)
def test_what_could_double_a_message_is_refused(start, event):
    with pytest.raises(ValueError, match="request"):
        after(*STARTS[start], event)


@pytest.mark.parametrize("start", STARTS)
def test_being_brought_again_or_found_changes_only_the_queue_id(start):
    old = after(*STARTS[start])
    found = apply(old, e.FoundInQueue("REAL"))
    assert apply(found, e.Brought([BOB], "Q1", NOW)) == found
    requeued = apply(found, e.Brought([BOB], "Q3", NOW))
    assert (found.queue_id, requeued.queue_id) == ("REAL", "Q3")
    assert requeued.recipients == old.recipients


@pytest.mark.parametrize("start", STARTS)
def test_it_is_woken_until_it_is_finished_or_has_left_the_queue(start):
    old = after(*STARTS[start])
    assert old.due == 0
    assert (reported(old).due is None) == (start in FINAL_STARTS)
    gone = apply(old, e.LeftQueue())
    assert (gone.due, gone.holds_route) == (None, False)
    assert apply(gone, e.Brought([BOB], "Q1", NOW)) == old


def test_a_report_that_is_out_of_date_finishes_nothing():
    old = after(*STARTS["in doubt"])
    new = apply(apply(old, attempted(Kind.ACCEPTED)), e.Reported(old.recipients, "Q1"))
    assert not new.recipients[BOB].finished


@pytest.mark.parametrize("start", ["new", "to smtp"])
def test_waits_for_a_fault_of_this_host_grow_to_the_longest_delay(start):
    delivery, waits = after(*STARTS[start]), []
    for _ in range(8):
        event = ON_RECIPIENTS["not attempted" if start == "new" else "hand-over failed"]
        delivery = reported(apply(delivery, event))
        waits.append((delivery.due - NOW) / 60)
    assert waits == [1, 2, 4, 8, 16, 32, 60, 60]


# The start and the time since; then the action as things usually are, and if SMTP is preferred.
PLANS = [
    ("new", 0, Post, HandOver),
    ("unreached", 60, Post, HandOver),
    ("open", 60, Post, HandOver),
    ("throttled", 60, Post, Post),
    ("deferred", 60, Post, Post),
    ("posting", 60, Post, Post),
    ("in doubt", 60, Post, Post),
    ("unreached", 2 * HOUR, HandOver, HandOver),
    ("open", 2 * HOUR, HandOver, HandOver),
    ("in doubt", 2 * HOUR, Post, Post),
    ("throttled", 2 * HOUR, Post, Post),
    ("deferred", 6 * DAY, Post, Post),
    ("throttled", 6 * DAY, Post, Post),
    ("throttled", 7 * DAY, GiveUp, GiveUp),
    ("in doubt", 7 * DAY, HandOver, HandOver),
    ("to smtp", 0, HandOver, HandOver),
    *((start, 1, Wait, Wait) for start in ("unreached", "throttled", "deferred", "in doubt")),
    *((start, DAY, Wait, Wait) for start in FINAL_STARTS),
]


def action(delivery, elapsed, **facts):
    return plan(delivery, [BOB], Facts(USUAL, **facts), NOW + elapsed)[BOB]


@pytest.mark.parametrize(("start", "elapsed", "usually", "if_smtp_is_preferred"), PLANS)
def test_plan(start, elapsed, usually, if_smtp_is_preferred):
    delivery = after(*STARTS[start])
    assert type(action(delivery, elapsed)) is usually
    assert type(action(delivery, elapsed, smtp_preferred="r")) is if_smtp_is_preferred
    assert type(action(delivery, elapsed, rerouted="r")) is Wait
    relayed = HandOver if usually is Post else usually
    assert type(action(delivery, elapsed, smtp_demanded={BOB: "r"})) is relayed


def test_an_address_that_idmx_cannot_carry_goes_by_smtp():
    assert action(after(), 0, smtp_demanded={BOB: "too long"}) == HandOver("too long")


def test_a_flush_is_an_attempt_unless_the_receiver_asked_for_time():
    assert action(reported(after(*STARTS["unreached"])), 1) == Post()
    assert action(reported(after(attempted(Kind.UNSETTLED, retry_after=9))), 1) == Wait()


@pytest.mark.parametrize(
    ("start", "elapsed", "end"), [("in doubt", 2 * HOUR, HandOver), ("throttled", 6 * DAY, GiveUp)]
)
def test_a_last_attempt_that_fails_ends_it_at_once(start, elapsed, end):
    failed = after(*STARTS[start], POSTING, attempted(Kind.UNREACHABLE, NOW + elapsed))
    assert type(action(failed, elapsed)) is end


def test_those_who_share_a_request_share_its_fate_although_one_is_brought():
    both = (BOB, CAROL)
    delivery = after(opened(*both), attempted(Kind.UNREACHABLE, names=both), names=both)
    assert plan(delivery, [BOB], Facts(USUAL), NOW + 60) == dict.fromkeys(both, Post())
    assert plan(delivery, [BOB], Facts(USUAL, smtp_demanded={BOB: "r"}), NOW + 60)[
        CAROL
    ] == HandOver("r")


@pytest.mark.parametrize("start", ["throttled", "deferred", "in doubt"])
def test_committed_mail_goes_on_by_idmx_when_nobody_chose_the_other_route(start):
    assert action(after(*STARTS[start]), 60, rerouted="r", by_accident=True) == Post()
    assert type(action(after(*STARTS["unreached"]), 60, rerouted="r", by_accident=True)) is Wait


def test_a_fault_of_this_host_neither_shortens_a_wait_nor_is_forgotten_by_a_new_request():
    throttled = attempted(Kind.UNSETTLED, retry_after=HOUR)
    assert reported(after(throttled, ON_RECIPIENTS["not attempted"])).due == NOW + HOUR
    twice = after(ON_RECIPIENTS["not attempted"], opened(BOB), ON_RECIPIENTS["not attempted"])
    assert reported(twice).due == NOW + 120


@pytest.mark.parametrize(
    "facts", [{"smtp_preferred": "r"}, {"smtp_demanded": {BOB: "r"}}, {"rerouted": "r"}]
)
def test_required_mail_fails_where_other_mail_would_leave_idmx(facts):
    assert type(action(after(e.Assessed(True)), 0, **facts)) is Fail


def test_required_mail_is_tried_to_the_end_and_is_free_once_it_is_not_required():
    required = after(e.Assessed(True), attempted(Kind.NOT_IDMX))
    assert action(required, DAY) == Post()
    assert action(apply(required, attempted(Kind.UNREACHABLE, NOW + 5 * DAY)), 5 * DAY) == GiveUp()
    assert type(action(apply(required, e.Assessed(False)), DAY)) is HandOver

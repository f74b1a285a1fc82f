"""A duplicate is excused only by the right trace fields and the right fault at the right time."""

from dataclasses import replace

import pytest

from tools.soak import faults
from tools.soak.evidence import BOUNCE, FALLBACK, MILTER, SMTP, TRANSPORT, Copy, Hop
from tools.soak.messages import Attempt, Message
from tools.soak.windows import (
    LEDGER_LOST,
    NO_ROUTE,
    POSTFIX_ALONE,
    UNKNOWN_OUTCOME,
    UNRECORDED,
    UNSEEN_250,
    Witnesses,
    explain,
)

TO = "m0-0@steady.test"
POSTED = Copy(MILTER, 100, 0, Hop("S1", 100), key="k1", arrival=Hop("R1", 100))
RELAYED = Copy(SMTP, 100, 0, Hop("S1", 100), arrival=Hop("R1", 100), departure=Hop("S1", 100))
HANDED = replace(RELAYED, path=FALLBACK, handovers=(Hop("F1", 100),))
BOUNCED = replace(HANDED, path=BOUNCE, arrival=None)
EXPIRED = {(TO, "F1"): "IDMX failed throughout the fallback window: no answer"}


def later(copy, **changes):
    return replace(copy, written=110, arrival=Hop("R2", 110), **changes)


REQUEUED = later(POSTED, key="k2", requeues=(Hop("S2", 105),))


def fault_at(kind, at, lasting=0):
    return faults.Fault(kind, at, at, at + lasting)


def window(first, second, kinds, at=100.5, recorded=("R2",), handed_over=EXPIRED, answer="250"):
    struck = [k if isinstance(k, faults.Fault) else fault_at(k, at) for k in kinds]
    witnesses = Witnesses(
        struck, set(recorded), {(TO, "deferred")}, handed_over, {"S1": [100, 108]}
    )
    found = explain(
        Message(0, [TO], attempts=[Attempt(answer), Attempt("250")]), TO, first, second, witnesses
    )
    return found and found[0]


ALL_FAULTS = (
    *faults.KILLS,
    faults.SENDING_POSTFIX,
    faults.RECEIVING_POSTFIX,
    faults.CUT,
    faults.SILENCE,
    faults.REQUEUE,
    faults.DISCOVERY,
)


@pytest.mark.parametrize(
    ("first", "second", "fault", "expected"),
    [
        (POSTED, later(POSTED), faults.BRIDGE, UNRECORDED),
        (POSTED, later(POSTED), faults.RECEIVING_POSTFIX, UNSEEN_250),
        (replace(POSTED, key="deferred"), later(POSTED), faults.BRIDGE, UNRECORDED),
        (POSTED, later(HANDED), faults.CUT, UNKNOWN_OUTCOME),
        (HANDED, later(HANDED, handovers=(Hop("F2", 110),)), faults.MILTER, UNRECORDED),
        (RELAYED, later(RELAYED), faults.SENDING_POSTFIX, POSTFIX_ALONE),
        (BOUNCED, replace(BOUNCED, handovers=(Hop("F2", 110),)), faults.MILTER, UNRECORDED),
        (RELAYED, later(POSTED), faults.RECEIVING_POSTFIX, POSTFIX_ALONE),
        (BOUNCED, BOUNCED, faults.SENDING_POSTFIX, POSTFIX_ALONE),
        (POSTED, POSTED, faults.RECEIVING_POSTFIX, POSTFIX_ALONE),
        (POSTED, later(HANDED), faults.LOST_ANSWERS, UNKNOWN_OUTCOME),
    ],
)
def test_a_window_needs_its_fault_at_that_time(first, second, fault, expected):
    assert window(first, second, [fault]) == expected
    assert window(first, second, [fault], at=90) is None
    assert window(first, second, [faults.POLICY, faults.DNS]) is None


@pytest.mark.parametrize(
    ("second", "evidence"),
    [
        (later(POSTED, key="k2"), {}),
        (later(POSTED), {"recorded": ("R1", "R2")}),
        (later(RELAYED), {}),
        (later(HANDED), {"handed_over": {(TO, "F1"): "it has no SVCB record"}}),
        (BOUNCED, {}),
        (later(POSTED, submission=1), {}),
    ],
)
def test_no_fault_excuses_what_the_product_could_have_prevented(second, evidence):
    assert window(POSTED, second, ALL_FAULTS, **evidence) is None


def test_a_submitter_that_heard_nothing_sends_again():
    assert window(POSTED, later(POSTED, submission=1), [], answer="closed") == UNSEEN_250


def test_silence_counts_for_as_long_as_it_lasts():
    assert window(POSTED, later(HANDED), [fault_at(faults.SILENCE, 80, 25)]) == UNKNOWN_OUTCOME
    assert window(POSTED, later(HANDED), [fault_at(faults.SILENCE, 80, 5)]) is None


def test_a_lost_ledger_excuses_only_a_request_that_was_in_doubt_then():
    again = later(POSTED, key="k2", path=TRANSPORT)
    for kind in (faults.LEDGER, faults.EMPTIED):
        assert window(POSTED, again, [faults.MILTER, fault_at(kind, 107)]) == LEDGER_LOST
        assert window(POSTED, again, [fault_at(kind, 107)]) is None
        assert window(POSTED, again, [faults.MILTER, fault_at(kind, 120)]) is None
    assert window(RELAYED, later(POSTED), [faults.LEDGER]) is None


def test_a_lost_ledger_excuses_no_new_key_for_the_same_request():
    lost = fault_at(faults.LEDGER, 107)
    assert window(POSTED, later(POSTED, key="k2"), [*ALL_FAULTS, lost]) is None
    assert window(POSTED, REQUEUED, [*ALL_FAULTS, lost]) is None
    assert window(POSTED, later(RELAYED), [faults.CUT, lost]) is None
    from_queue = later(POSTED, key="k2", path=TRANSPORT)
    assert window(POSTED, from_queue, [faults.CUT, lost]) is None
    assert window(POSTED, from_queue, [faults.MILTER, lost]) == LEDGER_LOST


@pytest.mark.parametrize(("keys", "expected"), [(["k1"], LEDGER_LOST), (["k1", "k2"], None)])
def test_a_lost_ledger_excuses_a_request_that_has_lost_a_recipient(keys, expected):
    other = "m0-1@steady.test"
    posted = {(other, key) for key in keys}
    witnesses = Witnesses([fault_at(faults.LEDGER, 101)], {"R1", "R2"}, set(), {}, posted=posted)
    found = explain(Message(0, [TO, other]), TO, POSTED, later(POSTED, key="k2"), witnesses)
    assert (found and found[0]) == expected


def test_smtp_after_a_request_needs_doubt_and_no_policy_daemon_as_postfix_took_it_up():
    copies, down = (POSTED, later(RELAYED)), fault_at(faults.POLICY, 107, 2)
    assert window(*copies, [faults.CUT, down]) == NO_ROUTE
    assert window(*copies, [down]) is None
    assert window(*copies, [faults.CUT, fault_at(faults.POLICY, 100, 2)]) is None


def test_a_dead_milter_excuses_smtp_only_after_the_window_or_without_its_ledger():
    copies = POSTED, later(RELAYED)
    briefly, long = (fault_at(faults.MILTER_DEAD, since, 30) for since in (100, 94))
    assert window(*copies, [briefly]) is None
    assert window(*copies, [briefly, fault_at(faults.EMPTIED, 105)]) == NO_ROUTE
    assert window(*copies, [faults.CUT, long]) == NO_ROUTE


def test_a_requeued_fallback_copy_is_judged_by_the_handover_that_doubled_it():
    def handed(*hops):
        return later(HANDED, handovers=(*HANDED.handovers, *hops))

    assert window(POSTED, handed(Hop("F2", 108)), [faults.CUT]) == UNKNOWN_OUTCOME
    first, second = (
        replace(HANDED, handovers=(Hop("F1", 100), Hop("F2", 120))),
        handed(Hop("F3", 130)),
    )
    assert window(first, second, [faults.MILTER], at=120) == UNRECORDED
    assert window(first, second, [faults.MILTER], at=100) is None


def test_a_fallback_copy_that_was_sent_and_handed_over_again():
    again = later(HANDED, handovers=(*HANDED.handovers, Hop("F2", 120)))
    assert window(HANDED, again, [faults.MILTER], at=120) == UNRECORDED
    assert window(HANDED, again, [faults.MILTER], at=100) is None
    assert window(HANDED, again, [faults.MILTER], at=120, handed_over={(TO, "F2"): "why"}) is None


def test_a_request_that_outlasted_the_milters_wait_and_then_had_no_route():
    late = later(RELAYED, left_to_queue=True)
    assert window(POSTED, late, [faults.POLICY], at=108) == NO_ROUTE
    assert window(POSTED, later(RELAYED), [faults.POLICY], at=108) is None
    assert window(POSTED, late, []) is None


def test_a_post_after_a_handover_needs_a_kill_before_its_record():
    assert window(HANDED, later(POSTED), [faults.MILTER], handed_over={}) == UNRECORDED
    assert window(HANDED, later(POSTED), [faults.MILTER]) is None
    assert window(HANDED, later(POSTED), [faults.CUT], handed_over={}) is None


def test_a_cut_long_before_the_queueing_counts_only_if_dns_kept_the_request_waiting():
    posted, second = (
        replace(POSTED, arrival=Hop("R1", 106)),
        replace(HANDED, handovers=(Hop("F1", 107),)),
    )
    cut, slow_dns = fault_at(faults.CUT, 101), fault_at(faults.SLOW_DNS, 99, 3)
    assert window(posted, later(second), [cut, slow_dns]) == UNKNOWN_OUTCOME
    assert window(posted, later(second), [cut]) is None
    assert window(posted, later(second), [slow_dns]) is None


def test_a_lost_ledger_excuses_only_a_handover_that_postfix_never_heard_of():
    assert window(HANDED, later(RELAYED), [faults.MILTER], handed_over={}) == UNRECORDED
    assert window(HANDED, later(RELAYED), [faults.MILTER]) is None
    copies = HANDED, later(RELAYED)
    assert window(*copies, [faults.LEDGER], handed_over={}) == LEDGER_LOST
    assert window(*copies, [faults.LEDGER]) is None

"""A duplicate is excused only by the right trace fields and the right fault at the right time."""

from dataclasses import replace

import pytest

from tools.soak import faults
from tools.soak.evidence import BOUNCE, FALLBACK, MILTER_DOOR, SMTP, Copy, Hop
from tools.soak.traffic import Message
from tools.soak.windows import UNKNOWN_OUTCOME, UNRECORDED, UNSEEN_250, Witnesses, explain

TO = "m0-0@steady.test"
POSTED = Copy(MILTER_DOOR, 100, 0, Hop("S1", 100), key="k1", arrival=Hop("R1", 100))
RELAYED = Copy(SMTP, 100, 0, Hop("S1", 100), arrival=Hop("R1", 100))
HANDED = replace(RELAYED, path=FALLBACK, fallback=Hop("F1", 100))
BOUNCED = replace(HANDED, path=BOUNCE, arrival=None)
EXPIRED = {(TO, "F1"): "IDMX failed throughout the fallback window: no answer"}


def later(copy, **changes):
    return replace(copy, written=110, arrival=Hop("R2", 110), **changes)


def window(first, second, kinds, at=100.5, recorded=("R2",), handed_over=EXPIRED, answer="250"):
    struck = [faults.Fault(kind, at, at) for kind in kinds]
    witnesses = Witnesses(struck, set(recorded), {(TO, "deferred")}, handed_over)
    found = explain(Message(0, [TO], 0, False, [answer, "250"]), TO, first, second, witnesses)
    return found and found[0]


ALL_FAULTS = (*faults.KILLS, faults.SENDING_POSTFIX, faults.RECEIVING_POSTFIX, faults.CUT)


@pytest.mark.parametrize(
    ("first", "second", "fault", "expected"),
    [
        (POSTED, later(POSTED), faults.BRIDGE, UNRECORDED),
        (POSTED, later(POSTED), faults.RECEIVING_POSTFIX, UNSEEN_250),
        (replace(POSTED, key="deferred"), later(POSTED), faults.BRIDGE, UNRECORDED),
        (POSTED, later(HANDED), faults.CUT, UNKNOWN_OUTCOME),
        (HANDED, later(HANDED, fallback=Hop("F2", 110)), faults.MILTER, UNRECORDED),
        (RELAYED, later(RELAYED), faults.SENDING_POSTFIX, UNSEEN_250),
        (BOUNCED, replace(BOUNCED, fallback=Hop("F2", 110)), faults.MILTER, UNRECORDED),
        (BOUNCED, BOUNCED, faults.SENDING_POSTFIX, UNSEEN_250),
        (POSTED, POSTED, faults.RECEIVING_POSTFIX, UNSEEN_250),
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

"""Whole lives of a delivery, on a clock that jumps to each due time."""

from itertools import chain, pairwise, repeat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from idmx_milter.protocol.outcome import Kind, Outcome
from idmx_milter.protocol.schedule import (
    History,
    RetryStep,
    Schedule,
    after_failure,
    next_step,
    on_this_clock,
)

START = 1_800_000_000
HOUR, DAY = 3600, 86_400
USUAL = Schedule()


def failure(kind, retry_after=0):
    return Outcome(kind, "4.0.0", "", retry_after)


DOWN, THROTTLED = failure(Kind.UNREACHABLE), failure(Kind.UNSETTLED)
chances = st.floats(0, 1)
waits = st.just(0) | st.integers(1, 3 * HOUR) | st.integers(1, 10 * DAY)
kinds = st.sampled_from([Kind.UNREACHABLE, Kind.UNSETTLED, Kind.DEFERRED])
failures = st.builds(failure, kinds, waits)


def live(outcomes, then=DOWN, chance=0.5, schedule=USUAL):
    """The times of the attempts, the last step and its time, all counted from the first attempt."""
    history, now, attempts = History(START, START), START, []
    for outcome in chain(outcomes, repeat(then, 1000)):
        if (step := next_step(history, schedule, now, early=False)) is not RetryStep.ATTEMPT:
            return attempts, step, now - START
        attempts.append(now - START)
        history = after_failure(history, outcome, schedule, now, now, chance)
        if history.due > now:
            assert next_step(history, schedule, history.due - 0.01, early=False) is RetryStep.WAIT
        now = max(now, history.due)
    raise AssertionError("the delivery never ends")


def test_an_outage_is_retried_for_two_hours_and_then_goes_by_smtp():
    attempts, step, end = live([])
    assert [time / 60 for time in attempts] == [0, 1, 3, 7, 15, 31, 63]
    assert (step, end / 60) == (RetryStep.FALL_BACK, 123)


@given(chances)
def test_delays_double_from_a_minute_to_an_hour_within_the_jitter(chance):
    attempts, _, _ = live([], THROTTLED, chance)
    for number, (before, after) in enumerate(pairwise(attempts[:-1])):
        assert 0.8 - 1e-6 <= (after - before) / min(60 * 2**number, HOUR) <= 1.2 + 1e-6


def test_the_jitter_spans_twenty_percent_each_way():
    assert [live([], chance=chance)[0][1] for chance in (0, 1)] == pytest.approx([48, 72])


@given(st.lists(failures, max_size=12), chances)
def test_the_receivers_wait_is_a_lower_bound_and_never_hastens(outcomes, chance):
    attempts, _, _ = live(outcomes, THROTTLED, chance)
    for number, (outcome, (before, after)) in enumerate(
        zip(outcomes, pairwise(attempts[:-1]), strict=False)
    ):
        usual = min(60 * 2**number, HOUR) * (0.8 + 0.4 * chance)
        assert after - before == pytest.approx(max(usual, outcome.retry_after))


@given(st.lists(failures, max_size=8), chances, st.integers(HOUR, 4 * HOUR))
def test_smtp_comes_only_after_a_window_of_eligible_failures(outcomes, chance, window):
    attempts, step, end = live(outcomes, DOWN, chance, Schedule(fallback_window=window))
    if all(outcome.kind is Kind.UNREACHABLE for outcome in outcomes[: len(attempts)]):
        assert step is RetryStep.FALL_BACK
        assert attempts[-1] < window <= end <= 5 * DAY
    else:
        assert (step, end) == (RetryStep.GIVE_UP, 5 * DAY)
        assert attempts[-1] <= end


@given(failures, st.floats(0, 6 * DAY))
def test_a_flush_is_an_attempt_unless_the_receiver_forbade_it(outcome, elapsed):
    history = after_failure(History(START, START), outcome, USUAL, START, START, 0.5)
    now = START + elapsed
    step = next_step(history, USUAL, now, early=True)
    assert (step is RetryStep.WAIT) == (now < START + min(outcome.retry_after, 5 * DAY))
    if step is RetryStep.FALL_BACK:
        assert outcome.kind is Kind.UNREACHABLE and now >= START + 2 * HOUR


def test_idmx_is_tried_before_smtp_however_late_the_first_attempt_is():
    assert next_step(History(START, START), USUAL, START + DAY, early=False) is RetryStep.ATTEMPT


def test_many_flushes_do_not_overflow_the_delay():
    history = after_failure(History(START, START, failures=10**6), DOWN, USUAL, START, START, 0.5)
    assert history.due == START + HOUR


def test_a_clock_that_jumps_ahead_gives_up_only_after_an_attempt():
    history, later = (
        after_failure(History(START, START), THROTTLED, USUAL, START, START, 0.5),
        START + 6 * DAY,
    )
    assert next_step(history, USUAL, later, early=False, has_key=True) is RetryStep.ATTEMPT
    history = after_failure(history, THROTTLED, USUAL, later, later, 0.5)
    assert next_step(history, USUAL, later, early=False, has_key=True) is RetryStep.GIVE_UP


def test_a_key_is_not_used_after_seven_days():
    history = after_failure(History(START, START), THROTTLED, USUAL, START, START, 0.5)
    assert (
        next_step(history, USUAL, START + 7 * DAY, early=False, has_key=True) is RetryStep.GIVE_UP
    )
    assert next_step(history, USUAL, START + 7 * DAY, early=False) is RetryStep.ATTEMPT


@pytest.mark.parametrize(("asked", "wait"), [(0, 60), (3 * HOUR, 3 * HOUR)])
def test_a_wait_that_began_on_a_fast_clock_keeps_its_length(asked, wait):
    ahead, throttled = START + 6 * DAY, failure(Kind.UNSETTLED, asked)
    history = after_failure(History(ahead, ahead), throttled, USUAL, ahead, ahead, 0.5)
    history = on_this_clock(history, START)
    assert (history.first_attempt, history.due) == (START, START + wait)
    assert next_step(history, USUAL, START + wait, early=False) is RetryStep.ATTEMPT

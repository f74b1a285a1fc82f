"""What happens next to one recipient of one message (errors §3, §3.1).

Pure functions of its history, the outcome and the time.
"""

import enum
import math
from dataclasses import dataclass, replace

from idmx_milter.protocol.outcome import Kind, Outcome

JITTER = 0.2


@dataclass(frozen=True, slots=True)
class Schedule:
    first_retry: float = 60
    longest_delay: float = 3600
    fallback_window: float = 2 * 3600  # infinite for mail that must never go by SMTP
    give_up: float = 5 * 86_400

    @property
    def key_lifetime(self) -> float:
        """Delivery §4: seven days, after which a receiver may have forgotten a key."""
        return self.give_up * 7 / 5

    def delay(self, earlier_failures: int) -> float:
        return min(self.first_retry * 2.0 ** min(earlier_failures, 32), self.longest_delay)


class RetryStep(enum.StrEnum):
    ATTEMPT = "attempt"
    WAIT = "wait"
    FALL_BACK = "fall back"
    GIVE_UP = "give up"


@dataclass(frozen=True, slots=True)
class History:
    first_attempt: float
    due: float
    not_before: float = 0  # what the receiver asked for
    failures: int = 0
    may_fall_back: bool = True
    last_attempt: float = 0  # when the last one that failed began


def next_step(
    history: History,
    schedule: Schedule,
    now: float,
    *,
    early: bool,
    has_key: bool = False,
    in_doubt: bool = False,
) -> RetryStep:
    """`early` asks for an attempt ahead of the schedule, as `postqueue -f` does.

    No time limit ends a delivery unasked, since the clock may have jumped or the host been
    down: a bounce, and SMTP for a request `in_doubt`, follow an attempt made after the limit.
    """
    elapsed, tried_until = (time - history.first_attempt for time in (now, history.last_attempt))
    window = schedule.fallback_window
    may_fall_back = history.may_fall_back and history.failures > 0 and window < math.inf
    if now < history.not_before and elapsed < schedule.give_up:
        return RetryStep.WAIT
    key_is_spent = has_key and elapsed >= schedule.key_lifetime
    if tried_until >= schedule.give_up or now < history.not_before or key_is_spent:
        return RetryStep.FALL_BACK if may_fall_back else RetryStep.GIVE_UP
    if may_fall_back and tried_until >= window:
        return RetryStep.FALL_BACK
    if now < history.due and not early:
        return RetryStep.WAIT
    return (
        RetryStep.FALL_BACK
        if may_fall_back and elapsed >= window and not in_doubt
        else RetryStep.ATTEMPT
    )


def after_failure(
    history: History, outcome: Outcome, schedule: Schedule, began: float, now: float, chance: float
) -> History:
    """The history after an attempt that `began` then. `chance`, from 0 to 1, sets the jitter."""
    delay = schedule.delay(history.failures) * (1 + JITTER * (2 * chance - 1))
    not_before = now + outcome.retry_after if outcome.retry_after else 0
    return replace(
        history,
        due=min(max(now + delay, not_before), history.first_attempt + schedule.give_up),
        not_before=not_before,
        failures=history.failures + 1,
        may_fall_back=history.may_fall_back and outcome.kind is Kind.UNREACHABLE,
        last_attempt=began,
    )


def on_this_clock(history: History, now: float) -> History:
    """Once the clock has gone back, each wait starts again with the length that it had."""
    if (ahead := max(history.first_attempt, history.last_attempt) - now) <= 0:
        return history
    return replace(
        history,
        first_attempt=min(history.first_attempt, now),
        due=history.due - ahead,
        not_before=history.not_before and history.not_before - ahead,
        last_attempt=min(history.last_attempt, now),
    )

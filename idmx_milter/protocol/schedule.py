"""What happens next to one recipient of one message (errors §3, §3.1).

Pure functions of its history, the outcome and the time.
"""

import enum
from dataclasses import dataclass, replace

from idmx_milter.protocol.outcome import Kind, Outcome

JITTER = 0.2


@dataclass(frozen=True, slots=True)
class Schedule:
    first_retry: float = 60
    longest_delay: float = 3600
    fallback_window: float = 2 * 3600
    give_up: float = 5 * 86_400


class Step(enum.StrEnum):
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


def next_step(history: History, schedule: Schedule, now: float, *, early: bool) -> Step:
    """`early` asks for an attempt ahead of the schedule, as `postqueue -f` does."""
    elapsed = now - history.first_attempt
    expired = elapsed >= schedule.give_up
    if not expired and (now < history.not_before or (now < history.due and not early)):
        return Step.WAIT
    if history.may_fall_back and history.failures and elapsed >= schedule.fallback_window:
        return Step.FALL_BACK
    return Step.GIVE_UP if expired else Step.ATTEMPT


def after_failure(
    history: History, outcome: Outcome, schedule: Schedule, now: float, chance: float
) -> History:
    """The history after a temporary failure. `chance`, from 0 to 1, sets the jitter."""
    delay = min(schedule.first_retry * 2 ** min(history.failures, 32), schedule.longest_delay)
    delay *= 1 + JITTER * (2 * chance - 1)
    not_before = now + outcome.retry_after if outcome.retry_after else 0
    return replace(
        history,
        due=min(max(now + delay, not_before), history.first_attempt + schedule.give_up),
        not_before=not_before,
        failures=history.failures + 1,
        may_fall_back=history.may_fall_back and outcome.kind is Kind.UNREACHABLE,
    )

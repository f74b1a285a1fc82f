"""What lies ahead for a queued recipient, for the commands that tell of it. No I/O."""

from typing import NamedTuple

from idmx_milter.outbound.delivery.state import Delivery, State
from idmx_milter.protocol.schedule import RetryStep, Schedule, next_step

_STEPS = {
    RetryStep.ATTEMPT: "retry",
    RetryStep.FALL_BACK: "fall back to SMTP",
    RetryStep.GIVE_UP: "bounce",
}
_AFTER = {
    State.ACCEPTED: "tell Postfix it was delivered",
    State.REJECTED: "bounce",
    State.TO_SMTP: "hand over to SMTP",
    State.HANDED_OVER: "tell Postfix it went by SMTP",
    State.PENDING: "leave to Postfix",
}


class Outlook(NamedTuple):
    step: str
    due: float | None
    shares_outage: str = ""  # the endpoint; it is woken before `due` if that answers another
    smtp_from: float | None = None


def outlook(delivery: Delivery, name: str, schedule: Schedule, now: float) -> Outlook:
    recipient, schedule = delivery.recipients[name], delivery.own_schedule(schedule)
    if recipient.state is not State.PENDING or not (history := recipient.history):
        retried = recipient.pause and recipient.state is State.PENDING
        step = "retry" if retried else _AFTER[recipient.state]
        return Outlook(step, recipient.pause.until if recipient.pause else None)
    shared = delivery.outage if recipient.due < now else ""  # its own time has passed
    due = recipient.last_turn(schedule) if shared else recipient.due
    in_doubt = delivery.in_doubt_at(name) is not None
    upcoming = next_step(history, schedule, max(due, now), early=False, in_doubt=in_doubt)
    falls_back = history.may_fall_back and not delivery.required
    smtp_from = recipient.last_turn(schedule) if falls_back else None
    return Outlook(_STEPS[upcoming], due, shared, smtp_from)

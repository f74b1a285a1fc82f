"""What comes next for a recipient that waits for IDMX."""

from typing import NamedTuple

from idmx_milter.outbound.delivery.state import Delivery, State
from idmx_milter.protocol.schedule import Schedule, Step, next_step

_STEPS = {Step.ATTEMPT: "retry", Step.FALL_BACK: "fall back to SMTP", Step.GIVE_UP: "bounce"}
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
    smtp_from: float | None = None
    shares_outage: str = ""


def outlook(delivery: Delivery, name: str, schedule: Schedule, now: float) -> Outlook:
    recipient = delivery.recipients[name]
    if recipient.state is not State.PENDING or not (history := recipient.history):
        if recipient.pause and recipient.state is State.PENDING:
            return Outlook("retry", recipient.due)
        return Outlook(_AFTER[recipient.state], recipient.pause.until if recipient.pause else None)
    in_doubt = delivery.may_have_arrived(name)
    step = next_step(history, schedule, max(history.due, now), early=False, in_doubt=in_doubt)
    smtp_from = history.first_attempt + schedule.fallback_window if history.may_fall_back else None
    return Outlook(_STEPS[step], recipient.due, smtp_from)

"""Every decision on a delivery, and every change to it. No I/O, no clock, no chance.

The states of one recipient:

                   Attempted (temporary failure), NotAttempted
                        ┌──────────┐
                        ▼          │      Attempted (accepted)
    Brought ───────► PENDING ──────┴──────────────────────────────────► ACCEPTED
                        │  │              Attempted (rejected), Expired
                        │  └──────────────────────────────────────────► REJECTED
                        │ LeftToSmtp, Attempted (no common version)
                        ▼                 HandedOver
                 ┌─► TO_SMTP ─────────────────────────────────────────► HANDED_OVER
                 └──────┘ HandOverFailed

A recipient in a state on the right is finished once Postfix has heard of it (Reported).

A pending recipient may be part of an open request, which is repeated with the same key and bytes:

    RequestOpened ──► open ──── Posting ───► in doubt at one endpoint ◄─┐ Posting, NotTaken
                       ▲                         │            └─────────┘
                       └──────── NotTaken ───────┘ (of the POST that began the doubt)

The request ends when each of its recipients has left PENDING, or has been deferred by a result.

A recipient is *committed* to IDMX while its request is in doubt, and for good once the receiver has
deferred or throttled it. SMTP could then double the message or bypass the receiver, so only the
draft's rules (errors §3) or a route of the operator's send it there.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import assert_never

from idmx_milter.outbound.delivery import events
from idmx_milter.outbound.delivery.events import Event, Timing
from idmx_milter.outbound.delivery.state import Delivery, Pause, Recipient, State
from idmx_milter.protocol.outcome import Kind, Outcome, unreachable
from idmx_milter.protocol.schedule import (
    History,
    RetryStep,
    Schedule,
    after_failure,
    next_step,
    on_this_clock,
)

_HAND_OVER_FAILED = "; handing over to SMTP failed: "
_NO_SMTP = "outbound.require rules SMTP out, but "
_ENDS_IN = {
    Kind.ACCEPTED: State.ACCEPTED,
    Kind.REJECTED: State.REJECTED,
    Kind.NOT_IDMX: State.TO_SMTP,
}


@dataclass(frozen=True, slots=True)
class Facts:
    """The world as `plan` needs it. Each text is a reason; `smtp_reasons` lists them."""

    schedule: Schedule
    rerouted: str | None = None  # the operator has a route that only Postfix itself can take
    by_accident: bool = False  # nobody chose `rerouted`, so committed mail goes on by IDMX
    smtp_demanded: Mapping[str, str] = field(default_factory=dict)  # by recipient
    smtp_preferred: str | None = None  # for those who are not committed


@dataclass(frozen=True, slots=True)
class Post:
    pass


@dataclass(frozen=True, slots=True)
class HandOver:
    reason: str


@dataclass(frozen=True, slots=True)
class GiveUp:
    pass


@dataclass(frozen=True, slots=True)
class Wait:
    reason: str | None = None  # for Postfix; without one, it hears the last answer again


@dataclass(frozen=True, slots=True)
class Fail:
    """In place of SMTP, for required mail. It counts as an attempt, and so ends in a bounce."""

    reason: str


Action = Post | HandOver | GiveUp | Wait | Fail


def plan(delivery: Delivery, names: Sequence[str], facts: Facts, now: float) -> dict[str, Action]:
    """What to do for `names`, and for those who share a request with one of them."""
    actions = {name: _action(delivery, name, facts, now) for name in names}
    shared = {
        key: action
        for name, action in actions.items()
        if (key := delivery.recipients[name].request) and not isinstance(action, Wait)
    }
    for name, recipient in delivery.recipients.items() if shared else ():
        if recipient.request in shared:
            actions[name] = shared[recipient.request]
    return actions


def _action(delivery: Delivery, name: str, facts: Facts, now: float) -> Action:
    recipient = delivery.recipients[name]
    history, in_doubt = recipient.history, delivery.in_doubt_at(name) is not None
    if recipient.final:
        return Wait()
    committed = delivery.is_committed(name)
    rerouted = None if committed and facts.by_accident else facts.rerouted
    if rerouted and not (delivery.required and recipient.state is State.PENDING):
        return Wait(f"leaving it to Postfix: {rerouted}")
    if recipient.state is State.TO_SMTP:
        return HandOver(_reason_for_smtp(recipient))
    # Until Postfix has heard the last answer, it is not asking for another.
    early, has_key = recipient.reported_as is not None, recipient.request is not None
    match history and next_step(
        history,
        delivery.own_schedule(facts.schedule),
        now,
        early=early,
        has_key=has_key,
        in_doubt=in_doubt,
    ):
        case RetryStep.WAIT:
            return Wait()
        case RetryStep.FALL_BACK:
            return HandOver(f"IDMX failed throughout the fallback window: {recipient.text}")
        case RetryStep.GIVE_UP:
            return GiveUp()
    reason = rerouted or facts.smtp_demanded.get(name)
    if not committed:
        reason = reason or facts.smtp_preferred
    if reason:
        return Fail(_NO_SMTP + reason) if delivery.required else HandOver(reason)
    return Post()


def apply(delivery: Delivery, event: Event) -> Delivery:
    match event:
        case events.Brought():
            return _brought(delivery, event)
        case events.Assessed(required):
            return delivery._replace(required=required)
        case events.RequestOpened():
            return _request_opened(delivery, event)
        case events.Posting(key, authority, peer):
            request = delivery.requests[key]
            if request.in_doubt_at not in (None, authority):
                raise ValueError(f"request {key} is in doubt at {request.in_doubt_at}")
            request = request._replace(in_doubt_at=authority, first_doubt=not request.in_doubt_at)
            return delivery._replace(peer=peer, requests={**delivery.requests, key: request})
        case events.NotTaken(key):
            if not (request := delivery.requests[key]).first_doubt:
                return delivery
            request = request._replace(in_doubt_at=None, first_doubt=False)
            return delivery._replace(requests={**delivery.requests, key: request})
        case events.Attempted():
            return _after_attempt(delivery, event)
        case events.NotAttempted(names, dsn, text, timing):
            return _change(delivery, names, None, lambda _, r: _not_attempted(r, dsn, text, timing))
        case events.Expired(names):
            return _change(delivery, names, State.PENDING, lambda _, r: _expired(r))
        case events.LeftToSmtp(names, reason):
            return _change(delivery, names, State.PENDING, lambda _, r: _left_to_smtp(r, reason))
        case events.HandedOver(names, queue_id):
            return _change(delivery, names, State.TO_SMTP, lambda _, r: _handed_over(r, queue_id))
        case events.HandOverFailed(names, cause, timing):
            return _change(
                delivery, names, State.TO_SMTP, lambda _, r: _not_handed_over(r, cause, timing)
            )
        case events.Reported(heard, queue_id):
            # What has changed since, Postfix has yet to hear.
            reported = {
                name: recipient._replace(reported_as=queue_id)
                for name, recipient in heard.items()
                if delivery.recipients[name] == recipient
            }
            return delivery._replace(recipients={**delivery.recipients, **reported})
        case events.FoundInQueue(queue_id):
            return delivery._replace(queue_id=queue_id)
        case events.LeftQueue():
            return delivery._replace(in_queue=False)
        case _:
            assert_never(event)


def _brought(delivery: Delivery, event: events.Brought) -> Delivery:
    recipients = dict.fromkeys(event.names, Recipient()) | {
        name: _on_this_clock(known, event.now) for name, known in delivery.recipients.items()
    }
    queue_id = delivery.queue_id if event.queue_id == delivery.claimed_id else event.queue_id
    return delivery._replace(
        recipients=recipients, queue_id=queue_id, claimed_id=event.queue_id, in_queue=True
    )


def _on_this_clock(recipient: Recipient, now: float) -> Recipient:
    history = recipient.history
    return recipient._replace(history=on_this_clock(history, now)) if history else recipient


def _request_opened(delivery: Delivery, event: events.RequestOpened) -> Delivery:
    """Its recipients share their fate from now on, and so one history."""
    request, now = event.request, event.now
    members = {name: delivery.recipients[name] for name in request.recipients}
    if any(member.request or member.state is not State.PENDING for member in members.values()):
        raise ValueError("a new request is only for pending recipients who are in no other")
    histories = [member.history or History(now, now) for member in members.values()]
    shared = History(
        first_attempt=min(history.first_attempt for history in histories),
        due=now,
        failures=max(history.failures for history in histories),
        may_fall_back=all(history.may_fall_back for history in histories),
    )
    joined = {
        name: member._replace(history=shared, request=request.key)
        for name, member in members.items()
    }
    if delivery.head not in (None, event.head):
        request = request._replace(own_head=event.head)
    return delivery._replace(
        trusted=True,
        head=event.head if delivery.head is None else delivery.head,
        recipients={**delivery.recipients, **joined},
        requests={**delivery.requests, request.key: request},
    )


def _after_attempt(delivery: Delivery, event: events.Attempted) -> Delivery:
    outcomes, timing = event.outcomes, event.timing
    if delivery.required:
        outcomes = {
            name: unreachable(_NO_SMTP + each.text) if each.kind is Kind.NOT_IDMX else each
            for name, each in outcomes.items()
        }
    spent = {
        delivery.requests[key].framing.boundary
        for name, outcome in outcomes.items()
        if outcome.kind is Kind.DEFERRED and (key := delivery.recipients[name].request)
    }
    counted = {boundary: delivery.deferrals.get(boundary, 0) + 1 for boundary in spent}
    return _change(
        delivery, outcomes, State.PENDING, lambda n, r: _attempted(r, outcomes[n], timing)
    )._replace(deferrals={**delivery.deferrals, **counted}, outage=event.outage)


def _change(
    delivery: Delivery,
    names: Iterable[str],
    source: State | None,
    change: Callable[[str, Recipient], Recipient],
) -> Delivery:
    """Changes those of `names` who are in `source`, or with None in any state that is not final."""
    recipients = dict(delivery.recipients)
    for name in names:
        if (old := recipients[name]).state is source or (source is None and not old.final):
            recipients[name] = change(name, old)
    in_use = {recipient.request for recipient in recipients.values()}
    requests = {key: request for key, request in delivery.requests.items() if key in in_use}
    head = delivery.head if requests else None
    return delivery._replace(recipients=recipients, requests=requests, head=head, outage="")


def _attempted(old: Recipient, outcome: Outcome, timing: Timing) -> Recipient:
    if state := _ENDS_IN.get(outcome.kind):
        return Recipient(state, old.history, None, outcome.dsn, outcome.text)
    history = old.history or History(timing.began, timing.began)
    if outcome.clocks_apart and not history.may_fall_back:  # ours may only seem to be past expiry
        return _paused(old, outcome.dsn, outcome.text, timing)
    history = after_failure(
        history, outcome, timing.schedule, timing.began, timing.now, timing.chance
    )
    request = None if outcome.kind is Kind.DEFERRED else old.request  # delivery §5.3
    return Recipient(State.PENDING, history, request, outcome.dsn, outcome.text)


def _not_attempted(old: Recipient, dsn: str, text: str, timing: Timing) -> Recipient:
    if old.state is State.TO_SMTP:
        return _not_handed_over(old, text, timing)
    return _paused(old, dsn, text, timing)


def _paused(old: Recipient, dsn: str, text: str, timing: Timing) -> Recipient:
    count = old.pause.number if old.pause else 0
    pause = Pause(timing.now + timing.schedule.delay(count), count + 1)
    return old._replace(dsn=dsn, text=text, reported_as=None, pause=pause)


def _expired(old: Recipient) -> Recipient:
    text = f"Delivery time expired. The last answer: {old.text}"
    return Recipient(State.REJECTED, old.history, None, "5.4.7", text)


def _left_to_smtp(old: Recipient, reason: str) -> Recipient:
    return Recipient(State.TO_SMTP, old.history, None, "2.0.0", reason)


def _handed_over(old: Recipient, queue_id: str) -> Recipient:
    text = f"handed to SMTP as {queue_id}: {_reason_for_smtp(old)}"
    return Recipient(State.HANDED_OVER, old.history, None, "2.0.0", text)


def _not_handed_over(old: Recipient, cause: str, timing: Timing) -> Recipient:
    return _paused(old, "4.3.0", f"{_reason_for_smtp(old)}{_HAND_OVER_FAILED}{cause}", timing)


def _reason_for_smtp(recipient: Recipient) -> str:
    return recipient.text.partition(_HAND_OVER_FAILED)[0]

"""The state of one message's delivery to one domain. The ledger stores it. No I/O."""

import enum
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from idmx_milter.protocol.body import Framing, new_boundary
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.envelope import Envelope
from idmx_milter.protocol.outcome import Kind, Outcome
from idmx_milter.protocol.schedule import History, Schedule, Step, after_failure, next_step


class State(enum.StrEnum):
    PENDING = "pending"
    ACCEPTED = "accepted"
    REJECTED = "rejected"
    TO_SMTP = "to_smtp"  # decided, and so never tried over IDMX again
    HANDED_OVER = "handed_over"


@dataclass(frozen=True, slots=True)
class Recipient:
    state: State = State.PENDING
    history: History | None = None  # None before the first attempt
    request: str | None = None  # the key of the request that must be repeated for it
    dsn: str = "4.0.0"
    text: str = "not tried yet"
    told: str | None = None  # the queue ID under which Postfix has heard `dsn` and `text`

    @property
    def final(self) -> bool:
        return self.state not in (State.PENDING, State.TO_SMTP)

    @property
    def finished(self) -> bool:
        return self.final and self.told is not None


@dataclass(frozen=True, slots=True)
class Request:
    """With the delivery's `head` and the body from Postfix's queue, it gives the same bytes."""

    key: str
    framing: Framing
    recipients: tuple[str, ...]
    unsure_at: str | None = None  # the authority that may have delivered it already


@dataclass
class Delivery:
    fingerprint: bytes
    domain: Domain
    sender: str
    arrived: tuple[float, float]  # the range that holds the date of Postfix's Received field
    token: str = field(default_factory=lambda: secrets.token_hex(8))  # shown in `mailq`
    queue_id: str = ""
    claimed_id: str = ""  # what the message itself says; `queue_id` may know better
    trusted: bool = False  # we may sign it
    peer: tuple[str, int, str] | None = None  # the host, port and address last posted to
    head: bytes | None = None  # the header block of the open requests
    recipients: dict[str, Recipient] = field(default_factory=dict)
    requests: dict[str, Request] = field(default_factory=dict)
    row: int | None = None  # its place in the ledger

    def step(self, name: str, schedule: Schedule, now: float) -> Step:
        recipient = self.recipients[name]
        if recipient.history is None:
            return Step.ATTEMPT
        # Until Postfix has heard the last answer, it is not asking for another.
        return next_step(recipient.history, schedule, now, early=recipient.told is not None)

    def with_companions(self, names: Iterable[str]) -> list[str]:
        """Recipients of one request share its fate, even if Postfix brings them apart."""
        chosen = dict.fromkeys(names)
        keys = {self.recipients[name].request for name in chosen} - {None}
        return list(chosen | {n: None for n, r in self.recipients.items() if r.request in keys})

    def is_committed(self, name: str) -> bool:
        """Whether SMTP could double the message or bypass the receiver's answer."""
        history = self.recipients[name].history
        return self.may_have_arrived(name) or (history is not None and not history.may_fall_back)

    def may_have_arrived(self, name: str) -> bool:
        recipient = self.recipients[name]
        if recipient.request:
            return self.requests[recipient.request].unsure_at is not None
        return recipient.state in (State.ACCEPTED, State.HANDED_OVER)

    @property
    def awaits_postfix(self) -> bool:
        return any(recipient.told is None for recipient in self.recipients.values())

    def open_request(self, envelope: Envelope, head: bytes, now: float) -> Request:
        names = tuple(map(str, envelope.recipients))
        key = secrets.token_hex(16)
        self.requests[key] = Request(key, Framing(new_boundary(), envelope.encode()), names)
        self.head = head
        histories = [self.recipients[name].history or History(now, now) for name in names]
        shared = History(
            first_attempt=min(history.first_attempt for history in histories),
            due=now,
            failures=max(history.failures for history in histories),
            may_fall_back=all(history.may_fall_back for history in histories),
        )
        for name in names:
            self.recipients[name] = replace(self.recipients[name], history=shared, request=key)
        return self.requests[key]

    def record(
        self, outcomes: dict[str, Outcome], schedule: Schedule, now: float, chance: float
    ) -> None:
        for name, outcome in outcomes.items():
            old = self.recipients[name]
            if state := _ENDS_IN.get(outcome.kind):
                history, request = old.history, None
            else:
                state, history = old.state, old.history or History(now, now)
                history = after_failure(history, outcome, schedule, now, chance)
                request = None if outcome.kind is Kind.DEFERRED else old.request
            self.recipients[name] = Recipient(state, history, request, outcome.dsn, outcome.text)
        in_use = {recipient.request for recipient in self.recipients.values()}
        self.requests = {key: request for key, request in self.requests.items() if key in in_use}
        if not self.requests:
            self.head = None

    def note(self, names: Sequence[str], dsn: str, text: str, state: State | None = None) -> None:
        """Records something that was not an IDMX attempt."""
        for name in names:
            recipient = self.recipients[name]
            state_now = state or recipient.state
            self.recipients[name] = replace(
                recipient, state=state_now, dsn=dsn, text=text, told=None
            )

    @property
    def holds_route(self) -> bool:
        """Whether Postfix must keep bringing this message to the transport."""
        return any(
            not recipient.finished and (recipient.history or recipient.state is not State.PENDING)
            for recipient in self.recipients.values()
        )

    def wake_at(self, now: float, soon: float, later: float) -> float | None:
        """When Postfix should bring the message again; None when all is finished."""
        times = []
        for recipient in self.recipients.values():
            if recipient.told is None:
                times.append(now + soon)
            elif not recipient.final:
                due = recipient.history.due if recipient.history else 0
                times.append(due if due > now else now + later)
        return min(times, default=None)


_ENDS_IN = {
    Kind.ACCEPTED: State.ACCEPTED,
    Kind.REJECTED: State.REJECTED,
    Kind.NOT_IDMX: State.TO_SMTP,
}

"""What is known of one message's delivery to one domain. Only `machine.apply` makes new states."""

import enum
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

from idmx_milter.protocol.body import Framing
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.schedule import History, Schedule


class State(enum.StrEnum):
    PENDING = "pending"
    ACCEPTED = "accepted"
    REJECTED = "rejected"
    TO_SMTP = "to_smtp"  # decided, and so never tried over IDMX again
    HANDED_OVER = "handed_over"


class Pause(NamedTuple):
    """A wait for a reason on this host. It is no failure of the receiver's."""

    until: float
    number: int  # among those in a row


class Recipient(NamedTuple):
    state: State = State.PENDING
    history: History | None = None  # None before the first attempt
    request: str | None = None  # the key of the request that must be repeated for it
    dsn: str = "4.0.0"
    text: str = "not tried yet"
    reported_as: str | None = None  # the queue ID under which Postfix has heard `dsn` and `text`
    pause: Pause | None = None

    @property
    def final(self) -> bool:
        return self.state is not State.PENDING and self.state is not State.TO_SMTP

    @property
    def finished(self) -> bool:
        return self.reported_as is not None and self.final

    @property
    def due(self) -> float:
        return max(self.pause.until if self.pause else 0, self.history.due if self.history else 0)

    def last_turn(self, schedule: Schedule) -> float:
        """When it is to fall back, or to get its last attempt."""
        if self.state is not State.PENDING or not (history := self.history):
            return self.due
        limit = schedule.fallback_window if history.may_fall_back else schedule.give_up
        return max(self.due, history.first_attempt + min(limit, schedule.give_up))


class Request(NamedTuple):
    """With its header block and the body from Postfix's queue, it gives the same bytes."""

    key: str
    framing: Framing
    recipients: tuple[str, ...]
    in_doubt_at: str | None = None  # the authority that may have delivered it already
    first_doubt: bool = False  # only the POST under way puts it in doubt; a crash forgets this
    # Where it is not the delivery's: a filter may give each recipient's copy a header of its own.
    own_head: bytes | None = None


class Delivery(NamedTuple):
    fingerprint: bytes
    domain: Domain
    sender: str
    arrived: tuple[float, float]  # the range that holds the date of Postfix's Received field
    token: str  # shown in `mailq`
    submission_id: str | None = None  # this and `labels` are the identity's; None if not known
    labels: str | None = None
    queue_id: str = ""
    claimed_id: str = ""  # what the message itself says; `queue_id` may know better
    in_queue: bool = True
    trusted: bool = False  # we have signed it
    peer: tuple[str, int, str] | None = None  # the host, port and address last posted to
    head: bytes | None = None  # the header block of the open requests
    recipients: Mapping[str, Recipient] = MappingProxyType({})
    requests: Mapping[str, Request] = MappingProxyType({})
    deferrals: Mapping[str, int] = MappingProxyType({})  # by the request's boundary
    outage: str = ""  # the endpoint, if the last attempt failed as any message's would have
    required: bool = False  # by outbound.require, so that it never goes by SMTP

    def own_schedule(self, usual: Schedule) -> Schedule:
        return replace(usual, fallback_window=math.inf) if self.required else usual

    def in_doubt_at(self, name: str) -> str | None:
        key = self.recipients[name].request
        return self.requests[key].in_doubt_at if key else None

    def head_of(self, key: str) -> bytes:
        return self.requests[key].own_head or self.head or b""

    def is_committed(self, name: str) -> bool:
        """Whether SMTP could double the message, or bypass what the receiver has answered."""
        recipient = self.recipients[name]
        if recipient.state is not State.PENDING:
            return False
        answered = recipient.history is not None and not recipient.history.may_fall_back
        return answered or self.in_doubt_at(name) is not None

    def may_have_arrived(self, name: str) -> bool:
        taken = self.recipients[name].state in (State.ACCEPTED, State.HANDED_OVER)
        return taken or self.in_doubt_at(name) is not None

    @property
    def awaits_postfix(self) -> bool:
        return any(recipient.reported_as is None for recipient in self.recipients.values())

    @property
    def holds_route(self) -> bool:
        """Whether Postfix must keep bringing this message to the transport."""
        return self.in_queue and any(
            not recipient.finished and (recipient.history or recipient.state is not State.PENDING)
            for recipient in self.recipients.values()
        )

    @property
    def due(self) -> float | None:
        """When Postfix should bring the message again; None when nothing is left to do."""
        times = (r.due if r.reported_as is not None else 0 for r in self._unfinished())
        return min(times, default=None) if self.in_queue else None

    def last_turn(self, schedule: Schedule) -> float:
        """Until when another message may try in its place."""
        schedule = self.own_schedule(schedule)
        return min(
            r.last_turn(schedule) if r.reported_as is not None else 0 for r in self._unfinished()
        )

    def _unfinished(self) -> Iterator[Recipient]:
        return (recipient for recipient in self.recipients.values() if not recipient.finished)

"""A copy is a message for as long as it has one queue ID. A filter or a fallback makes another."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from idmx_milter.admin.trace.addresses import folded
from idmx_milter.admin.trace.events import Event, Kind, is_on_site
from idmx_milter.postfix.settings import names

_LEAVES_QUEUE = (Kind.REMOVED, Kind.DELETED, Kind.REQUEUED)
_NEVER_QUEUED = (Kind.REFUSED, Kind.DISCARDED, Kind.TURNED_AWAY)
_OUR_DAEMONS = ("milter", "bridge")
_LOGGED_WITHIN = 60  # our daemons log once Postfix has answered, and it may have finished by then
_PICKED_UP_WITHIN = 10


@dataclass(frozen=True, eq=False)
class Copy:
    events: tuple[Event, ...]
    id_is_reused: bool = False  # by a later message, so this one is gone

    @property
    def first(self) -> Event:
        return self.events[0]

    @property
    def queue_id(self) -> str:
        return self.first.queue_id

    @property
    def has_beginning(self) -> bool:
        """Mail that Postfix writes itself, such as a bounce, begins with its Message-ID."""
        return self.first.kind in (Kind.SUBMITTED, Kind.IDENTIFIED)

    @cached_property
    def has_end(self) -> bool:
        return not self.queue_id or self.id_is_reused or any(map(_ends_copy, self.events))

    @cached_property
    def sender(self) -> str | None:
        return next((event.sender for event in self.events if event.sender is not None), None)

    @cached_property
    def message_id(self) -> str:
        message_id = next((e.message_id for e in self.events if e.kind is Kind.IDENTIFIED), "")
        return "" if message_id == "<>" else message_id

    @cached_property
    def recipients(self) -> set[str]:
        return {folded(name) for e in self.events for name in (e.recipient, e.alias) if name}

    @cached_property
    def deliveries(self) -> list[Event]:
        return [event for event in self.events if event.kind is Kind.DELIVERED]

    @cached_property
    def _relays(self) -> set[str]:
        return {delivery.peer for delivery in self.deliveries}

    @cached_property
    def requests(self) -> set[tuple[str, str]]:
        """The signer is verified, so no request can take the place of another domain's."""
        return {(event.signer, event.receipt) for event in self.events if event.signer}

    @cached_property
    def refusals(self) -> set[tuple[str | None, str]]:
        return {(e.sender, folded(e.recipient)) for e in self.events if e.kind in _NEVER_QUEUED}

    @property
    def may_be_from_filter(self) -> bool:
        return self.first.kind is Kind.SUBMITTED and is_on_site(self.first.peer)

    def is_requeued(self, earlier: "Copy") -> bool:
        return (
            self.first.agent == "pickup"
            and self.first.earlier_id == earlier.queue_id != ""
            and earlier.events[-1].line < self.first.line
            and earlier.events[-1].kind not in (Kind.REMOVED, Kind.DELETED)
        )

    def is_same_request(self, earlier: "Copy") -> bool:
        """Its repeat, or the bridge's line on a refusal that the bridge's smtpd has logged."""
        lately = self.first.line.time - earlier.events[-1].line.time <= _LOGGED_WITHIN
        return bool(self.requests & earlier.requests) or (
            (self.first.agent, self.queue_id) == ("bridge", "")
            and f"/{names.INBOUND_SMTPD}" in earlier.first.line.program
            and bool(self.refusals & earlier.refusals)
            and lately
        )

    def is_made_by(self, delivery: Event, earlier: "Copy") -> bool:
        """Only by the word of Postfix or of a program on this site, never by a stranger's."""
        born = self.first.line
        if delivery.agent == "pipe":
            in_time = born.time <= delivery.line.time + _PICKED_UP_WITHIN
        else:
            in_time = born < delivery.line
        if not (self.queue_id and earlier.first.line < born and in_time):
            return False
        if delivery.next_id:
            return delivery.next_id == self.queue_id
        if self.recipients and folded(delivery.recipient) not in self.recipients:
            return False
        if self.first.earlier_id == earlier.queue_id and not delivery.over_idmx:
            return True
        # The filter names no queue ID. A message that is merely sent twice goes the same way.
        return (
            may_go_to_filter(delivery)
            and self.may_be_from_filter
            and self.message_id == earlier.message_id != ""
            and delivery.peer not in self._relays
        )


def may_go_to_filter(delivery: Event) -> bool:
    by_agent = delivery.agent in ("smtp", "lmtp", "pipe") and not delivery.over_idmx
    return by_agent and is_on_site(delivery.peer)


def split_into_copies(events: Iterable[Event]) -> Iterator[Copy]:
    """The events are of one queue ID, which Postfix may have used several times."""
    current: list[Event] = []
    ended = queued = False
    for event in sorted(set(events)):
        if current and _begins_another(event, current[-1], ended, queued):
            yield Copy(tuple(current), id_is_reused=True)
            current, ended, queued = [], False, False
        current.append(event)
        ended, queued = ended or event.kind in _LEAVES_QUEUE, queued or event.kind is Kind.ACTIVE
    if current:
        yield Copy(tuple(current))


def is_boundary(event: Event) -> bool:
    return event.kind in (Kind.SUBMITTED, *_LEAVES_QUEUE)


def _begins_another(event: Event, last: Event, ended: bool, queued: bool) -> bool:
    lately = event.line.time - last.line.time <= _LOGGED_WITHIN
    if event.kind is Kind.IDENTIFIED:  # a header check may refuse a message before this is logged
        return ended or queued or (_ends_copy(last) and not lately)
    return event.kind is Kind.SUBMITTED or (ended and not (event.agent in _OUR_DAEMONS and lately))


def _ends_copy(event: Event) -> bool:
    return event.kind in _LEAVES_QUEUE or (event.kind in _NEVER_QUEUED and event.of_whole_message)

"""A message's copies, joined, and what has become of each recipient."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from idmx_milter.admin.trace.addresses import folded
from idmx_milter.admin.trace.copies import Copy
from idmx_milter.admin.trace.events import Event, Kind
from idmx_milter.postfix.settings import names

_VERDICTS = (Kind.DELIVERED, Kind.REFUSED, Kind.DISCARDED, Kind.TURNED_AWAY)
_RESULTS = (*_VERDICTS, Kind.RECEIVED, Kind.DEFERRED)
_ENDS = (*_VERDICTS, Kind.DELETED, Kind.EXPIRED)


class Result(NamedTuple):
    """The last word on a recipient."""

    address: str  # empty where the log names none
    event: Event
    copy: Copy

    @property
    def is_final(self) -> bool:
        return self.event.kind in _ENDS and not self.event.is_fallback


@dataclass(frozen=True, eq=False)
class Timeline:
    copies: tuple[Copy, ...]  # the oldest first
    passed_on: Mapping[Event, Copy]  # each delivery that only made another copy

    @property
    def message_id(self) -> str:
        return next((copy.message_id for copy in self.copies if copy.message_id), "")

    @property
    def sender(self) -> str | None:
        return next((copy.sender for copy in self.copies if copy.sender is not None), None)

    @property
    def queue_ids(self) -> list[str]:
        return [copy.queue_id for copy in self.copies if copy.queue_id]

    @cached_property
    def events(self) -> list[Event]:
        return sorted(event for copy in self.copies for event in copy.events)

    def members_of(self, address: str) -> set[str]:
        """That address and all that it has become, folded."""
        members = {folded(address)}
        for copy in self.copies:
            members |= {folded(e.recipient) for e in copy.events if folded(e.alias) in members}
        return members

    def results(self, members: Collection[str] | None = None) -> list[Result]:
        """For those recipients, or for all."""
        last: dict[str, Result] = {}
        for copy in self.copies:
            for event in copy.events:
                if event.kind in _RESULTS and event.recipient and not event.of_whole_message:
                    self._note(last, Result(event.recipient, event, copy))
            if fate := _fate_of(copy):
                waiting = [key for key, result in last.items() if self._waits_in(copy, result)]
                last |= {key: Result(last[key].address, fate, copy) for key in waiting}
                if not waiting:  # Postfix names no recipient before it tries to deliver
                    last.setdefault(folded(fate.recipient), Result(fate.recipient, fate, copy))
        return [
            result
            for key, result in last.items()
            if members is None or key in members or result.event.of_whole_message or not key
        ]

    def _waits_in(self, copy: Copy, result: Result) -> bool:
        if result.event.kind in _ENDS:
            return self.passed_on.get(result.event) is copy
        return result.copy is copy or copy.is_requeued(result.copy)

    def _note(self, last: dict[str, Result], result: Result) -> None:
        event, key = result.event, folded(result.address)
        if event.kind is Kind.RECEIVED and (key in last or key in self._aliases):
            return  # the bridge has logged later than Postfix
        if (alias := last.get(folded(event.alias))) and alias.event in self.passed_on:
            del last[folded(event.alias)]
        last[key] = result

    @cached_property
    def _aliases(self) -> set[str]:
        return {folded(event.alias) for event in self.events if event.alias}

    @cached_property
    def _is_for_report(self) -> bool:
        return any(event.peer.endswith(f"[{names.RECEIPT_SOCKET}]") for event in self.events)

    def is_report_on(self, other: "Timeline") -> bool:
        """A message's header passes the queue once more, to bring about a success report."""
        same = self.message_id == other.message_id
        return same and self._is_for_report and not other._is_for_report


def _fate_of(copy: Copy) -> Event | None:
    """What befell all those recipients of the copy who were still waiting."""
    for event in reversed(copy.events):
        if event.kind in (Kind.DELETED, Kind.EXPIRED):
            return event
        if event.kind in _RESULTS and (event.of_whole_message or not event.recipient):
            return event
    if any(
        event.kind in _RESULTS and event.agent not in ("smtpd", "bridge") for event in copy.events
    ):
        return None
    if copy.has_end:
        return None
    held = next((event for event in copy.events if event.kind is Kind.HELD), None)
    return held or copy.first


def join(copies: Collection[Copy]) -> list[Timeline]:
    passed_on: dict[Event, Copy] = {}
    families: dict[Copy, list[Copy]] = {}
    by_clue: dict[object, list[Copy]] = defaultdict(list)
    for copy in sorted(copies, key=lambda copy: copy.first):
        families[copy] = []
        clues = {copy.queue_id, copy.message_id, *copy.requests, *copy.refusals} - {""}
        candidates = {each for clue in (*clues, copy.first.earlier_id) for each in by_clue[clue]}
        for earlier in sorted(candidates, key=lambda each: each.first, reverse=True):
            made_by = [
                delivery
                for delivery in earlier.deliveries
                if delivery not in passed_on and copy.is_made_by(delivery, earlier)
            ]
            if made_by or copy.is_requeued(earlier) or copy.is_same_request(earlier):
                passed_on |= dict.fromkeys(made_by, copy)
                families[copy] = families[earlier]
                break
        families[copy].append(copy)
        for clue in clues | {delivery.next_id for delivery in copy.deliveries if delivery.next_id}:
            by_clue[clue].append(copy)
    return [Timeline(tuple(family), passed_on) for c, family in families.items() if family[0] is c]

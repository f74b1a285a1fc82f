"""Puts a timeline into words, and into the form that `trace --json` prints."""

from collections.abc import Collection, Iterator
from dataclasses import asdict
from typing import Any

from idmx_milter.admin.trace.addresses import folded
from idmx_milter.admin.trace.events import Event, Kind
from idmx_milter.admin.trace.log import Line
from idmx_milter.admin.trace.query import Query
from idmx_milter.admin.trace.timeline import Result, Timeline
from idmx_milter.admin.trace.waits import Waits

_VERBS = {
    Kind.RECEIVED: "Received",
    Kind.DELIVERED: "Delivered",
    Kind.DEFERRED: "Deferred",
    Kind.REFUSED: "Refused",
    Kind.DISCARDED: "Discarded",
    Kind.TURNED_AWAY: "Turned away for now",
}


def recipients_asked_for(timeline: Timeline, query: Query) -> set[str] | None:
    """None for all. Whoever asks for one recipient of a mailing does not want the others."""
    asked = folded(query.text)
    is_recipient = any(asked in copy.recipients for copy in timeline.copies)
    is_sender = asked in {folded(copy.sender or "") for copy in timeline.copies}
    return timeline.members_of(asked) if is_recipient and not is_sender else None


def report_on(timeline: Timeline, members: Collection[str] | None, waits: Waits) -> dict[str, Any]:
    return {
        "message_id": timeline.message_id or None,
        "sender": timeline.sender,
        "queue_ids": timeline.queue_ids,
        "events": [
            {
                "time": line.time,
                "queue_id": event.queue_id or None,
                "kind": _kind(event, timeline),
                "recipient": event.recipient or None,
                "text": _sentence(event, timeline),
            }
            for line, event in sorted(_in_order_of_cause(timeline))
            if event.text and _concerns(event, members)
        ],
        "recipients": [_recipient(result, waits) for result in timeline.results(members)],
    }


def _in_order_of_cause(timeline: Timeline) -> Iterator[tuple[Line, Event]]:
    """Whoever hands a message to Postfix logs that last. Such a line moves up to the new copy."""
    made = {timeline.passed_on.get(event) for event in timeline.events}
    for copy in timeline.copies:
        for event in copy.events:
            if later := timeline.passed_on.get(event):
                yield min(event.line, later.first.line), event
            elif event.kind is Kind.RECEIVED:
                yield copy.first.line, event
            elif not (event.kind is Kind.SUBMITTED and copy in made):
                yield event.line, event


def _concerns(event: Event, members: Collection[str] | None) -> bool:
    for_all = members is None or not event.recipient or event.of_whole_message
    return for_all or folded(event.recipient) in (members or ())


def _kind(event: Event, timeline: Timeline) -> str:
    if event.is_fallback:
        return "fell_back"
    return "passed_on" if event in timeline.passed_on else event.kind


def _sentence(event: Event, timeline: Timeline) -> str:
    who = event.recipient + (f" (for {event.alias})" if event.alias else "")
    if event.is_fallback:
        return f"Fell back to SMTP as {event.next_id}: {who}: {event.text.partition(': ')[2]}"
    if copy := timeline.passed_on.get(event):
        return f"Passed on by {event.peer} as {copy.queue_id}: {who}"
    if event.agent == "bridge":
        signed = f", signed by {event.signer}, id {event.receipt}" if event.signer else ""
        how = f" over IDMX from {event.peer}{signed}"
    elif event.over_idmx:
        how = " over IDMX" + " while the author waited" * (event.agent == "milter")
    else:
        how = f", relay {event.peer}" if event.peer not in ("", "none") else ""
    if event.kind in _VERBS or event.agent == "bridge":
        verb = _VERBS.get(event.kind, "Repeated")
        return ": ".join(filter(None, [verb + how, who, event.text]))
    return event.text


def _recipient(result: Result, waits: Waits) -> dict[str, Any]:
    event, wait = result.event, waits.of(result)
    known = result.is_final or (event.kind is Kind.RECEIVED and result.copy.has_end)
    return {
        "address": result.address or None,
        "outcome": "waiting" if wait else event.kind if known else "unknown",
        "over_idmx": event.over_idmx and not event.is_fallback,
        "answer": event.text,
        "receiver_id": event.receipt or None,
        "wait": wait and asdict(wait),
    }

"""The per-recipient results in a 200 response (delivery §5.2)."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from idmx_milter.protocol import documents
from idmx_milter.protocol.mailbox import Mailbox
from idmx_milter.protocol.problems import Problem
from idmx_milter.protocol.response import LONGEST_WAIT


class Status(enum.StrEnum):
    ACCEPTED = "accepted"
    REJECTED = "rejected"
    DEFERRED = "deferred"


@dataclass(frozen=True, slots=True)
class Result:
    """A result as a sender reads it."""

    status: Status
    problem: Problem
    retry_after: float = 0


def result_entry(
    recipient: Mailbox,
    status: Status,
    problem: Mapping[str, object] | None = None,
    retry_after: int | None = None,
) -> dict[str, object]:
    """A result as a receiver writes it."""
    entry = {
        "recipient": recipient.written,
        "status": status,
        "problem": problem,
        "retry_after": retry_after,
    }
    return {name: value for name, value in entry.items() if value is not None}


def encode_results(entries: Iterable[Mapping[str, object]]) -> bytes:
    return documents.encode({"results": list(entries)})


def parse_results(body: bytes) -> dict[Mailbox, Result]:
    """Results by recipient, never by position. One with contradicting results has none."""
    entries = documents.decode_object(body).get("results")
    if not isinstance(entries, list):
        raise ValueError("no results array")
    results: dict[Mailbox, Result] = {}
    contradicted = set()
    for entry in entries:
        match entry:
            case {"recipient": str(address), "status": str(status)}:
                try:
                    recipient = Mailbox.from_smtp(address)
                except ValueError:
                    continue
                result = Result(
                    Status(status) if status in tuple(Status) else Status.DEFERRED,
                    Problem.read(entry.get("problem")),
                    _seconds(entry.get("retry_after")),
                )
                if results.setdefault(recipient, result).status is not result.status:
                    contradicted.add(recipient)
    return {to: result for to, result in results.items() if to not in contradicted}


def _seconds(value: object) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool) and value > 0:
        return min(value, LONGEST_WAIT)
    return 0

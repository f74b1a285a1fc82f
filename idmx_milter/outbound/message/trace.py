"""The Received fields that Postfix writes. Anyone can write one that looks the same."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from idmx_milter.postfix.settings import names
from idmx_milter.protocol.response import parse_date

# Postfix starts a line with "by", and allows no space or parenthesis in a HELO name.
_STAMP = re.compile(
    r"(?:\AReceived: |\n\t)by \S+ \([^(),\n]*+(?:, from userid (?P<user>[0-9]{1,10}))?\)"
    r"(?: with [^\s;]++)?\s++id (?P<queue_id>[0-9A-Za-z]+)"
)
_BY = re.compile(r"\sby (\S+)")


@dataclass(frozen=True, slots=True)
class Hop:
    """One pass through a queue, of this Postfix or another."""

    queue_id: str
    arrived: float
    depth: int  # how many Received fields of any kind stand above it
    requeued: bool  # by `postsuper -r`
    fell_back: bool  # it came through idmx-fallback


@dataclass(frozen=True, slots=True)
class Trace:
    hops: tuple[Hop, ...]  # the newest first

    @property
    def before_requeueing(self) -> list[Hop]:
        """Each hop under whose queue ID the message stood when it was requeued."""
        return [below for hop, below in zip(self.hops, self.hops[1:], strict=False) if hop.requeued]

    @property
    def requeues(self) -> int:
        """How many hops at the top `postsuper -r` has put on an earlier one."""
        return len(list(takewhile(lambda hop: hop.requeued, self.hops[:-1])))


def is_received(field: bytes) -> bool:
    return field[:9].lower() == b"received:"


def read_trace(fields: Sequence[bytes], postfix_uid: int) -> Trace:
    hops = (
        Hop(
            queue_id=stamp["queue_id"],
            arrived=_date_of(field),
            depth=depth,
            requeued=stamp["user"] == str(postfix_uid),
            fell_back=names.FALLBACK_SMTPD in field,
        )
        for depth, field in enumerate(_received(fields))
        if (stamp := _STAMP.search(field))
    )
    return Trace(tuple(hops))


def arrivals(fields: Sequence[bytes], hostnames: Collection[str]) -> Iterator[float]:
    """When the message came here, each time. Other hosts' fields may be of any age."""
    for depth, field in enumerate(_received(fields)):
        if not depth or any(name in hostnames for name in _BY.findall(field)):
            yield _date_of(field)


def _received(fields: Sequence[bytes]) -> Iterator[str]:
    return (field.decode("latin-1") for field in fields if is_received(field))


def _date_of(field: str) -> float:
    return parse_date(field.rpartition(";")[2]) or 0

"""What the Received fields tell of a message's way through this host."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from idmx_milter.postfix import names
from idmx_milter.protocol.response import parse_date

# Postfix starts a line with "by", and allows no space or parenthesis in a HELO name.
_STAMP = re.compile(
    r"(?:\AReceived: |\n\t)by (?P<host>\S+) \([^),]*(?:, from userid (?P<user>[0-9]{1,10}))?\)"
    r"(?: with (?P<protocol>\S+))?\s+id (?P<queue_id>[0-9A-Za-z]+)"
)
_CLIENT = re.compile(r"Received: from (?P<helo>\S+)(?: \(\S+ \[(?:IPv6:)?(?P<address>[^\]\s]+)\])?")
_BY_IDMX = re.compile(r"\swith\s{1,100}IDMX\s")


@dataclass(frozen=True, slots=True)
class Hop:
    """One Received field that this Postfix wrote."""

    queue_id: str
    arrived: float
    client: str | None = None  # its address, empty if unreadable; None for local mail
    authenticated: bool = False
    requeued: bool = False  # by `postsuper -r`
    fell_back: bool = False  # it came through the fallback door


@dataclass(frozen=True, slots=True)
class Trace:
    hops: tuple[Hop, ...]  # the newest first
    came_by_idmx: bool

    @property
    def origin(self) -> Hop | None:
        """The hop that names the message for good: `postsuper -r` only adds newer ones."""
        below = max((n + 1 for n, hop in enumerate(self.hops) if hop.requeued), default=0)
        return self.hops[below] if below < len(self.hops) else None


def is_received(field: bytes) -> bool:
    return field[:9].lower() == b"received:"


def read_trace(fields: Iterable[bytes], hostnames: Collection[str], postfix_uid: int) -> Trace:
    received = [field.decode("latin-1") for field in fields if is_received(field)]
    hops = filter(None, (_hop(field, hostnames, postfix_uid) for field in received))
    return Trace(tuple(hops), any(map(_BY_IDMX.search, received)))


def _hop(field: str, hostnames: Collection[str], postfix_uid: int) -> Hop | None:
    stamp = _STAMP.search(field)
    if not stamp or stamp["host"] not in hostnames:
        return None
    client = _CLIENT.match(field)
    return Hop(
        queue_id=stamp["queue_id"],
        arrived=parse_date(field.rpartition(";")[2]) or 0,
        client=(client["address"] or "") if client else None,
        authenticated=(stamp["protocol"] or "").endswith(("SMTPA", "SMTPSA")),  # RFC 3848
        requeued=stamp["user"] == str(postfix_uid),
        fell_back=bool(client and client["helo"] == names.FALLBACK_DOOR),
    )

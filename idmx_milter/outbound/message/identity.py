"""What the Received fields tell of a message's way through this host."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from idmx_milter.postfix import names
from idmx_milter.protocol.response import parse_date

# Postfix starts a line with "by", and allows no space or parenthesis in a HELO name.
# In front of a proxy filter it has no queue ID to name.
_STAMP = re.compile(
    r"(?:\AReceived: |\n\t)by (?P<host>\S+) \([^(),\n]*+(?:, from userid (?P<user>[0-9]{1,10}))?\)"
    r"(?: with (?P<protocol>[^\s;]++))?(?:\s++id (?P<queue_id>[0-9A-Za-z]+))?"
)
_CLIENT = re.compile(r"Received: from (?P<helo>\S+)(?: \(\S+ \[(?:IPv6:)?(?P<address>[^\]\s]+)\])?")
_BY_IDMX = re.compile(r"\swith\s{1,100}IDMX\s")
_VERIFIED = re.compile(rb"(?is)authentication-results:.*\bidmx=pass")
_DELIVERED = re.compile(rb"(?i)(?:delivered-to|x-original-to|x-sieve-redirected-from):")


@dataclass(frozen=True, slots=True)
class Hop:
    """One Received field that this Postfix wrote."""

    queue_id: str
    arrived: float
    client: str | None = None  # its address, empty if unreadable; None for local mail
    authenticated: bool = False
    requeued: bool = False  # by `postsuper -r`
    fell_back: bool = False  # it came through the fallback smtpd


@dataclass(frozen=True, slots=True)
class Trace:
    hops: tuple[Hop, ...]  # those with a queue ID, the newest first
    came_by_idmx: bool
    was_delivered: bool  # to a mailbox or a command, which has sent it on
    anonymous_clients: tuple[str, ...]  # of every hop without a login

    @property
    def origin(self) -> Hop | None:
        """The hop that names the message for good: `postsuper -r` only adds newer ones."""
        below = max((n + 1 for n, hop in enumerate(self.hops) if hop.requeued), default=0)
        return self.hops[below] if below < len(self.hops) else None


def is_received(field: bytes) -> bool:
    return field[:9].lower() == b"received:"


def read_trace(fields: Sequence[bytes], hostnames: Collection[str], postfix_uid: int) -> Trace:
    received = [field.decode("latin-1") for field in fields if is_received(field)]
    hops = list(filter(None, (_hop(field, hostnames, postfix_uid) for field in received)))
    clients = (hop.client for hop in hops if hop.client is not None and not hop.authenticated)
    return Trace(
        hops=tuple(hop for hop in hops if hop.queue_id),
        came_by_idmx=any(map(_BY_IDMX.search, received)) or any(map(_VERIFIED.match, fields)),
        was_delivered=any(map(_DELIVERED.match, fields)),
        anonymous_clients=tuple(dict.fromkeys(clients)),
    )


def _hop(field: str, hostnames: Collection[str], postfix_uid: int) -> Hop | None:
    stamp = _STAMP.search(field)
    if not stamp or stamp["host"] not in hostnames:
        return None
    client = _CLIENT.match(field)
    return Hop(
        queue_id=stamp["queue_id"] or "",
        arrived=parse_date(field.rpartition(";")[2]) or 0,
        client=(client["address"] or "") if client else None,
        authenticated=(stamp["protocol"] or "").endswith(("SMTPA", "SMTPSA")),  # RFC 3848
        requeued=stamp["user"] == str(postfix_uid),
        fell_back=bool(client and client["helo"] == names.FALLBACK_SMTPD),
    )

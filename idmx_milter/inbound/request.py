"""One HTTP request."""

import asyncio
import contextlib
import functools
import ipaddress
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import NamedTuple, TypeVar

from idmx_milter.config.model import Inbound
from idmx_milter.inbound.refusal import Code, Refusal
from idmx_milter.protocol.components import RequestHead
from idmx_milter.protocol.envelope import Envelope
from idmx_milter.protocol.key_id import KeyId

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Read = Callable[[], Awaitable[bytes]]

T = TypeVar("T")

SLOWEST_UPLOAD = 8 * 1024  # bytes a second
STALLED_AFTER = 2  # seconds behind that pace


class Incoming(NamedTuple):
    method: bytes
    target: bytes
    fields: Iterable[tuple[bytes, bytes]]  # names in lower case
    read: Read  # the next piece of the body; empty once no more will come
    is_awaited: Callable[[], bool]  # whether the client can still get a response
    http2: bool


class HttpRequest:
    def __init__(self, incoming: Incoming, peer: Address | None, inbound: Inbound) -> None:
        """There is no `peer` on a Unix socket."""
        self.id = str(uuid.uuid4())
        self.began = time.monotonic()
        self.signer: KeyId | None = None  # once verified
        self.envelope: Envelope | None = None  # once read
        self.received = 0  # bytes of the body
        self.is_awaited = incoming.is_awaited
        self._read = incoming.read
        self._wait: asyncio.Timeout | None = None
        self._interruption: Refusal | None = None
        fields: dict[str, list[str]] = {}
        for name, value in incoming.fields:
            fields.setdefault(name.decode("latin-1"), []).append(value.decode("latin-1"))
        path, _, query = incoming.target.decode("latin-1").partition("?")
        self.head = RequestHead(
            incoming.method.decode("latin-1"),
            ",".join(fields.get("host", ())).lower().removesuffix(":443"),
            path,
            fields,
            query,
        )
        self.address = peer or parse_address("127.0.0.1")
        self.proxied = peer is None or inbound.trusts(peer)
        self.forwarded = False  # whether a proxy has named the client
        if self.proxied:
            # Only the last entry is the proxy's own word.
            with contextlib.suppress(ValueError):
                self.address = parse_address(self.head.field("x-forwarded-for").rpartition(",")[2])
                self.forwarded = True
        self.speaks_idmx = self.proxied or incoming.http2
        self.source = source_of(self.address)

    @property
    def holders(self) -> tuple[str, ...]:
        """Those against whom limits count it."""
        return (self.signer.domain, self.source) if self.signer else (self.source,)

    @property
    def waiting(self) -> bool:
        """Whether `interrupt` can end it now."""
        return self._wait is not None and not self._wait.expired()

    @property
    def stalled(self) -> bool:
        return time.monotonic() - self.began > STALLED_AFTER + self.received / SLOWEST_UPLOAD

    def interrupt(self, refusal: Refusal) -> None:
        assert self._wait
        self._wait.reschedule(0)
        self._wait, self._interruption = None, refusal

    async def wait_for(self, awaitable: Awaitable[T], deadline: float | None = None) -> T:
        """For what the sender can hold up. Raises TimeoutError, or what `interrupt` was given."""
        try:
            async with asyncio.timeout_at(deadline) as self._wait:
                return await awaitable
        finally:
            self._wait = None
            if self._interruption:
                raise self._interruption

    async def body(self, length: int, patience: float) -> AsyncIterator[bytes]:
        """Waits `patience` seconds for each piece, and that much longer than a slow line needs."""
        now = asyncio.get_running_loop().time
        deadline = now() + patience + length / SLOWEST_UPLOAD
        while length > 0:
            try:
                piece = await self.wait_for(self._read(), min(deadline, now() + patience))
            except TimeoutError:
                raise Refusal(Code.BODY_INCOMPLETE, "the body came too slowly") from None
            if not piece:
                raise Refusal(Code.BODY_INCOMPLETE, "the body broke off")
            length -= len(piece)
            self.received += len(piece)
            if length < 0:
                raise Refusal(Code.INVALID_BODY, "the body is longer than Content-Length")
            yield piece


@functools.lru_cache(1024)
def source_of(address: Address) -> str:
    """The address as limits count it. One IPv6 host has a whole /64."""
    return str(address) if address.version == 4 else f"{address.packed[:8].hex(':', 2)}::/64"


@functools.lru_cache(1024)
def parse_address(text: str) -> Address:
    """Without the IPv6 dress that a dual-stack socket gives IPv4, and without a zone."""
    address = ipaddress.ip_address(text.strip().partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address

"""One HTTP request, taken from ASGI."""

import asyncio
import contextlib
import functools
import ipaddress
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any

from idmx_milter.config.model import Network
from idmx_milter.inbound.refusal import Code, Refusal
from idmx_milter.protocol.components import RequestHead
from idmx_milter.protocol.key_record import KeyId

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Message = Mapping[str, Any]
Receive = Callable[[], Awaitable[Message]]

SLOWEST_UPLOAD = 8 * 1024  # bytes a second


class HttpRequest:
    def __init__(self, scope: Message, receive: Receive, proxies: Sequence[Network]) -> None:
        self.id = str(uuid.uuid4())
        self.began = time.monotonic()
        self.signer: KeyId | None = None  # once verified
        self._receive = receive
        fields: dict[str, list[str]] = {}
        for name, value in scope["headers"]:
            fields.setdefault(name.decode("latin-1"), []).append(value.decode("latin-1"))
        self.head = RequestHead(
            scope["method"],
            ",".join(fields.get("host", ())).lower().removesuffix(":443"),
            scope["raw_path"].decode("latin-1"),
            fields,
            scope["query_string"].decode("latin-1"),
        )
        self.address = parse_address(scope["client"][0])
        proxied = any(self.address in network for network in proxies)
        self.speaks_idmx = proxied or scope["http_version"] == "2"
        if proxied:
            # Only the last entry is the proxy's own word.
            with contextlib.suppress(ValueError):
                self.address = parse_address(self.head.field("x-forwarded-for").rpartition(",")[2])
        self.source = source_of(self.address)

    async def body(self, length: int, patience: float) -> AsyncIterator[bytes]:
        """Waits `patience` seconds for each piece, and that much longer than a slow line needs."""
        now = asyncio.get_running_loop().time
        deadline = now() + patience + length / SLOWEST_UPLOAD
        while length > 0:
            try:
                async with asyncio.timeout_at(min(deadline, now() + patience)):
                    message = await self._receive()
            except TimeoutError:
                raise Refusal(Code.BODY_INCOMPLETE, "the body came too slowly") from None
            piece = message.get("body", b"")
            length -= len(piece)
            if length < 0:
                raise Refusal(Code.INVALID_BODY, "the body is longer than Content-Length")
            if length and not message.get("more_body"):
                raise Refusal(Code.BODY_INCOMPLETE, "the body broke off")
            yield piece


def source_of(address: Address) -> str:
    """The address as limits count it. One IPv6 host has a whole /64."""
    return str(address) if address.version == 4 else f"{address.packed[:8].hex(':', 2)}::/64"


@functools.lru_cache(1024)
def parse_address(text: str) -> Address:
    """Without the IPv6 dress that a dual-stack socket gives IPv4, and without a zone."""
    address = ipaddress.ip_address(text.strip().partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address

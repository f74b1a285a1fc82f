"""One accepted connection, from its TLS handshake to its end."""

import asyncio
import contextlib
import socket
import ssl
import time

from idmx_milter.config.model import Inbound
from idmx_milter.inbound.http.app import App
from idmx_milter.inbound.http.connections import Connection
from idmx_milter.inbound.http.exchange import Response
from idmx_milter.inbound.http.http1 import Http1
from idmx_milter.inbound.http.http2 import Http2
from idmx_milter.inbound.request import Address, Incoming, source_of

_HTTP2_START = b"PRI"
_CLOSE_WITHIN = 5
_EVICT_WITHIN = 0.05


def allows_http1(inbound: Inbound) -> bool:
    return not inbound.tls or bool(inbound.trusted_proxies)


class Client(Connection):
    """Cancel `task` to close it, which is safe while it has no request under way."""

    def __init__(
        self,
        app: App,
        link: socket.socket,
        peer: Address | None,
        tls: ssl.SSLContext | None,
        allow_http1: bool,
    ) -> None:
        super().__init__(source_of(peer) if peer else "", time.monotonic())
        self.peer = peer
        self._app = app
        self._http: Http1 | Http2 | None = None
        self._winding_down = False
        self.task = asyncio.create_task(self._run(link, tls, allow_http1))

    def wind_down(self) -> None:
        """Ends it once its requests are answered. One that is new may still make its first."""
        if self._http and self.used and not self._winding_down:
            self._http.wind_down()
        self._winding_down = True

    async def _run(self, link: socket.socket, tls: ssl.SSLContext | None, http1: bool) -> None:
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(reader)
        with contextlib.suppress(OSError, EOFError):
            transport, _ = await loop.connect_accepted_socket(lambda: protocol, link, ssl=tls)
            writer = asyncio.StreamWriter(transport, protocol, reader, loop)
            try:
                start = await reader.readexactly(len(_HTTP2_START)) if http1 else b""
                version = Http1 if http1 and start != _HTTP2_START else Http2
                self._http = version(reader, writer, self._respond)
                await self._http.run(start)
            finally:
                self._http = None  # or only the garbage collector would free its buffers
                writer.close()
                with contextlib.suppress(OSError, asyncio.CancelledError):
                    grace = _EVICT_WITHIN if self.task.cancelling() else _CLOSE_WITHIN
                    await asyncio.wait_for(writer.wait_closed(), grace)
                transport.abort()

    async def _respond(self, incoming: Incoming) -> Response:
        if self._http and self._winding_down and not self.used:
            self._http.wind_down()
        self.requests, self.used = self.requests + 1, True
        try:
            return await self._app.respond(incoming, self.peer)
        finally:
            self.requests, self.idle_since = self.requests - 1, time.monotonic()

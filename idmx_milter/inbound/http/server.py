"""HTTP/2, with TLS 1.3 unless a proxy has ended that, by granian within this process."""

import asyncio
import os
import socket

from granian.constants import HTTPModes, Interfaces
from granian.http import HTTP1Settings, HTTP2Settings
from granian.log import LogLevels
from granian.net import SocketHolder  # type: ignore[attr-defined]
from granian.server.embed import Server

from idmx_milter.inbound.http.app import App
from idmx_milter.inbound.http.certificate import Pair
from idmx_milter.inbound.http.connections import connection_limit
from idmx_milter.inbound.http.descriptors import backlog

MAX_HEADER_BLOCK = 32 * 1024

_HTTP2 = HTTP2Settings(
    # Each upload may have a window's worth in memory, and moves one window in a round trip.
    # This size moves 25 MiB in eight, and keeps twenty large uploads within 150 MiB.
    initial_stream_window_size=3328 * 1024,
    initial_connection_window_size=8 * 1024 * 1024,
    max_frame_size=64 * 1024,
    max_concurrent_streams=100,
    max_headers_size=MAX_HEADER_BLOCK,
    keep_alive_interval=60_000,  # milliseconds
    keep_alive_timeout=60,
)


class HttpServer(Server):
    """Serves one socket, with one certificate or none, from now until `done`."""

    def __init__(
        self, app: App, listener: socket.socket, pair: Pair | None, allow_http1: bool
    ) -> None:
        super().__init__(
            app,
            interface=Interfaces.ASGINL,
            http=HTTPModes.auto if allow_http1 else HTTPModes.http2,
            http1_settings=HTTP1Settings(max_buffer_size=MAX_HEADER_BLOCK),
            http2_settings=_HTTP2,
            websockets=False,
            # Above the limit, so that a newcomer gets in and an idle connection goes for it.
            backpressure=connection_limit() * 5 // 4,
            log_level=LogLevels.error,
            log_dictconfig={"handlers": {}, "loggers": {}},
        )
        self._listener = listener
        self.done = asyncio.create_task(self.serve())
        if pair:
            # granian aborts on a bad pair, so it reads the checked copy, not files that may change.
            pem = os.fdopen(os.memfd_create("pair"), "wb", buffering=0)
            pem.write(pair.pem)
            path = f"/proc/self/fd/{pem.fileno()}"
            self.ssl_ctx = (True, path, path, None, "tls1.3", None, [], False)  # type: ignore[assignment]
            self.done.add_done_callback(lambda _: pem.close())

    def drain(self) -> None:
        """Closes the socket and sends GOAWAY. Requests under way are finished."""
        self.stop()  # type: ignore[no-untyped-call]

    def _init_shared_socket(self) -> None:
        """granian's own socket would silently share the port with a second bridge."""
        is_unix = self._listener.family == socket.AF_UNIX
        self._shd = SocketHolder(self._listener.detach(), is_unix, backlog())  # type: ignore[call-arg,assignment]

"""TLS 1.3 and HTTP/2, by granian within this process."""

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
from idmx_milter.inbound.http.listener import BACKLOG

MAX_CONNECTIONS = 10_000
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


class HttpsServer(Server):
    """Serves one certificate on one socket, from now until `done`."""

    def __init__(self, app: App, listener: socket.socket, pair: Pair, allow_http1: bool) -> None:
        super().__init__(
            app,
            interface=Interfaces.ASGINL,
            http=HTTPModes.auto if allow_http1 else HTTPModes.http2,
            http1_settings=HTTP1Settings(max_buffer_size=MAX_HEADER_BLOCK),
            http2_settings=_HTTP2,
            websockets=False,
            backpressure=MAX_CONNECTIONS,
            log_level=LogLevels.error,
            log_dictconfig={"handlers": {}, "loggers": {}},
        )
        self._listener = listener
        # granian aborts on a bad pair, so it reads the checked copy, not files that may change.
        self._pem = os.fdopen(os.memfd_create("pair"), "wb", buffering=0)
        self._pem.write(pair.pem)
        path = f"/proc/self/fd/{self._pem.fileno()}"
        self.ssl_ctx = (True, path, path, None, "tls1.3", None, [], False)  # type: ignore[assignment]
        self.done = asyncio.create_task(self.serve())
        self.done.add_done_callback(lambda _: self._pem.close())

    def drain(self) -> None:
        """Closes the socket and sends GOAWAY. Requests under way are finished."""
        self.stop()  # type: ignore[no-untyped-call]

    def _init_shared_socket(self) -> None:
        """granian's own socket would silently share the port with a second bridge."""
        self._shd = SocketHolder(self._listener.detach(), False, BACKLOG)  # type: ignore[call-arg,assignment]

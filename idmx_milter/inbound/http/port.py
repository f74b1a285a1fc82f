"""Accepts connections on `inbound.listen`, each with the certificate of the moment."""

import asyncio
import functools
import logging
import socket
import time
from collections import Counter
from pathlib import Path

from idmx_milter.config.model import Inbound
from idmx_milter.inbound import report
from idmx_milter.inbound.http import handover
from idmx_milter.inbound.http.app import App
from idmx_milter.inbound.http.certificate import Pair, load_pair, tls_context
from idmx_milter.inbound.http.client import Client, allows_http1
from idmx_milter.inbound.http.connections import connection_limit, log_closed, surplus
from idmx_milter.inbound.http.listener import listen_on
from idmx_milter.inbound.request import parse_address
from idmx_milter.runtime.errors import OperatorError
from idmx_milter.runtime.stamps import stamps_of

log = logging.getLogger(__name__)

RESTART_GRACE = 1  # for connections that came just before a restart, while new ones wait
_CROWDED_PAUSE = 0.1
_PAUSE_AFTER_ERROR = 1


class Port:
    def __init__(self, app: App, inbound: Inbound) -> None:
        self._app = app
        self._clients: set[Client] = set()
        self._closed: Counter[tuple[str, str]] = Counter()  # by reason and source, to be logged
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None
        self._pair: Pair | None = None
        self.configure(inbound)

    def configure(self, inbound: Inbound) -> None:
        """Raises OperatorError, and changes nothing, if the certificate cannot serve."""
        stamp = stamps_of(files := _pair_files(inbound))
        pair, tls = (load_pair(*files), tls_context(*files)) if files else (None, None)
        if pair and tls:
            tls.set_alpn_protocols(["h2", "http/1.1"] if allows_http1(inbound) else ["h2"])
            expires = pair.leaf.not_valid_after_utc
            report.CERTIFICATE_EXPIRY.set(expires.timestamp())
            if self._pair not in (None, pair):
                log.info("serving a certificate that is valid until %s", expires.date())
                self._wind_down()
        self._inbound, self._pair_stamp, self._pair, self._tls = inbound, stamp, pair, tls

    async def follow_certificate(self) -> None:
        if stamps_of(_pair_files(self._inbound)) != self._pair_stamp:
            try:
                self.configure(self._inbound)
            except OperatorError as error:
                raise OperatorError(f"keeping the old one: {error}") from None

    def open(self) -> None:
        self._listener = handover.take(self._inbound.listen) or listen_on(self._inbound.listen)
        self._listener.setblocking(False)
        self._resume()

    async def thin(self) -> None:
        """Call this every second."""
        self._close_surplus()
        log_closed(self._closed)
        self._closed.clear()

    async def hand_over(self) -> None:
        """From now on, new connections wait for the next bridge."""
        handover.leave(self._listener, self._inbound.listen)
        self._stop_listening()
        await asyncio.sleep(RESTART_GRACE)

    def drain(self) -> None:
        self._stop_listening()
        self._wind_down()

    @property
    def drained(self) -> bool:
        return not self._clients

    def _wind_down(self) -> None:
        for client in self._clients:
            client.wind_down()

    def _stop_listening(self) -> None:
        if self._pause:
            self._pause.cancel()
        if self._listener.fileno() >= 0:
            self._loop.remove_reader(self._listener.fileno())
            self._listener.close()

    def _resume(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        # Above the limit, so that a newcomer gets in and an idle connection goes for it.
        room, pause = connection_limit() * 5 // 4 - len(self._clients), _CROWDED_PAUSE
        try:
            for _ in range(room):
                link, address = self._listener.accept()
                peer = None if link.family == socket.AF_UNIX else parse_address(address[0])
                client = Client(self._app, link, peer, self._tls, allows_http1(self._inbound))
                self._clients.add(client)
                client.task.add_done_callback(functools.partial(self._forget, client))
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            log.warning("new connections wait: %s", error.strerror)
            pause = _PAUSE_AFTER_ERROR
        self._loop.remove_reader(self._listener.fileno())
        self._pause = self._loop.call_later(pause, self._resume)
        self._loop.call_soon(self._close_surplus)  # once the newcomers' tasks have begun

    def _forget(self, client: Client, _: object) -> None:
        self._clients.remove(client)

    def _close_surplus(self) -> None:
        """Limits on a proxy's connections are the proxy's job."""
        theirs = [
            client
            for client in self._clients
            if client.peer and not (self._inbound.trusts(client.peer) or client.task.cancelling())
        ]
        closing = surplus(theirs, connection_limit(), time.monotonic())
        for client in filter(closing.__contains__, theirs):
            client.task.cancel()
            self._closed[closing[client], client.source] += 1


def _pair_files(inbound: Inbound) -> list[Path]:
    return [path for path in (inbound.certificate, inbound.private_key) if path]

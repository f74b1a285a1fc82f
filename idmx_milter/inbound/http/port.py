"""Keeps a server on `inbound.listen`, and replaces it when the certificate changes."""

import asyncio
import logging
from pathlib import Path

from idmx_milter.config.model import Inbound
from idmx_milter.inbound import report
from idmx_milter.inbound.http import handover
from idmx_milter.inbound.http.app import App
from idmx_milter.inbound.http.certificate import Pair, load_pair
from idmx_milter.inbound.http.listener import listen_on
from idmx_milter.inbound.http.server import HttpServer
from idmx_milter.runtime.errors import OperatorError
from idmx_milter.runtime.stamps import stamps_of

log = logging.getLogger(__name__)

HANDSHAKE_GRACE = 3  # for connections that reached the old socket just before a renewal
RESTART_GRACE = 1  # the same before a restart, while new ones wait


class Port:
    def __init__(self, app: App, inbound: Inbound) -> None:
        self._app = app
        self._servers: list[HttpServer] = []  # the last one takes new connections
        self._serving: tuple[Pair | None, bool] | None = None
        self.configure(inbound)

    def configure(self, inbound: Inbound) -> None:
        """Raises OperatorError, and changes nothing, if the certificate cannot serve."""
        files = _pair_files(inbound)
        self._pair_stamp, self._pair = stamps_of(files), load_pair(*files) if files else None
        self._inbound = inbound

    async def keep_open(self) -> None:
        if stamps_of(_pair_files(self._inbound)) != self._pair_stamp:
            try:
                self.configure(self._inbound)
            except OperatorError as error:
                raise OperatorError(f"keeping the old one: {error}") from None
        pair = self._pair
        wanted = pair, pair is None or bool(self._inbound.trusted_proxies)
        if wanted == self._serving:
            if not (done := self._servers[-1].done).done():
                return
            log.error("the HTTP server ended; starting it again", exc_info=done.exception())
        old = [server for server in self._servers if not server.done.done()]
        listen = self._inbound.listen
        listener = handover.take(listen) or listen_on(listen, beside_ours=bool(old))
        self._servers = [*old, HttpServer(self._app, listener, *wanted)]
        self._serving = wanted
        if pair:
            expires = pair.leaf.not_valid_after_utc
            report.CERTIFICATE_EXPIRY.set(expires.timestamp())
            if old:
                log.info("serving a certificate that is valid until %s", expires.date())
                await asyncio.sleep(HANDSHAKE_GRACE)
                old[-1].drain()

    async def hand_over(self) -> None:
        """From now on, new connections wait for the next bridge."""
        try:
            handover.leave(listen_on(self._inbound.listen, beside_ours=True), self._inbound.listen)
        except OperatorError as error:
            log.warning("the port is closed until the next start: %s", error)
        await asyncio.sleep(RESTART_GRACE)

    def drain(self) -> None:
        for server in self._servers:
            server.drain()

    @property
    def drained(self) -> bool:
        return all(server.done.done() for server in self._servers)


def _pair_files(inbound: Inbound) -> list[Path]:
    return [path for path in (inbound.certificate, inbound.private_key) if path]

"""Opens the connection for a large message while Postfix is still handing it to us."""

import asyncio
import contextlib
from collections.abc import Iterable

from idmx_milter.discovery.decision import Choice
from idmx_milter.discovery.parts import DiscoveryParts
from idmx_milter.net.https import CONNECT_TIMEOUT, NoResponse
from idmx_milter.protocol.capabilities import CAPABILITIES_PATH
from idmx_milter.protocol.domain import Domain


class EarlyConnection:
    def __init__(self, parts: DiscoveryParts) -> None:
        self._parts = parts
        self._loop = asyncio.get_running_loop()

    def open(self, domains: Iterable[Domain | None]) -> None:
        """For any thread. Nothing waits for it, and the POST meets any fault for itself."""
        for domain in set(domains):
            if domain and domain in self._parts.routes:
                asyncio.run_coroutine_threadsafe(self._open(domain), self._loop)

    async def _open(self, domain: Domain) -> None:
        decision, https = await self._parts.discovery.decide(domain), self._parts.https
        if decision.choice is Choice.IDMX and decision.peers:
            with contextlib.suppress(NoResponse):  # `repeat` takes the bulk connection
                peer = decision.peers[0]
                await https.request(peer, "GET", CAPABILITIES_PATH, CONNECT_TIMEOUT, repeat=True)

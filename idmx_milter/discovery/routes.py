"""The domains whose mail Postfix is to give to our transport."""

import asyncio
import time
from collections.abc import Callable, Collection

from idmx_milter.config.live import LiveConfig
from idmx_milter.discovery.feed import Feed
from idmx_milter.discovery.lanes import Lanes
from idmx_milter.discovery.store import Route
from idmx_milter.protocol.domain import Domain

_RECHECK_ENDED = 0.5


class Routes:
    """A route that has ended stays for as long as its deliveries need it."""

    def __init__(self, config: LiveConfig, lanes: Lanes, feed: Feed) -> None:
        self._config = config
        self._lanes = lanes
        self._feed = feed
        self._live: dict[Domain, Route] = {}
        self._ended: dict[Domain, Route] = {}
        self._outside_rollout: dict[Domain, Route] = {}  # valid, should the rollout come back
        self._has_ended = asyncio.Event()

    def __contains__(self, domain: object) -> bool:
        """Whether its new mail is to go by IDMX. For any thread."""
        return domain in self._live

    def __len__(self) -> int:
        return len(self._live)

    def all(self) -> Collection[Route]:
        return [*self._live.values(), *self._ended.values()]

    def follow(self, route: Route, has_deliveries: bool = False) -> None:
        """Raises OSError if its lane cannot be made; Postfix then gets no route."""
        domain, rollout = route.domain, self._config.current.outbound.rollout
        is_live = route.valid_until > time.time() and rollout.sends(domain)
        self._outside_rollout.pop(domain, None)
        if route.valid_until and not rollout.sends(domain):
            self._outside_rollout[domain] = route
        if domain not in self._feed.domains:
            if not (is_live or has_deliveries):
                return
            self._lanes.add(domain)
            self._feed.add(domain)
        (self._ended if is_live else self._live).pop(domain, None)
        (self._live if is_live else self._ended)[domain] = route
        if not is_live:
            self._has_ended.set()

    def follow_rollout(self) -> None:
        for route in (*self.all(), *self._outside_rollout.values()):
            self.follow(route)

    async def withdraw_ended(
        self, has_unfinished: Callable[[Domain], bool], has_committed: Callable[[Domain], bool]
    ) -> None:
        """One round of a chore, which sleeps while no route has ended."""
        await self._has_ended.wait()
        for route in list(self._ended.values()):
            if not route.lingers(time.time(), has_unfinished, has_committed):
                del self._ended[route.domain]
                self._feed.remove(route.domain)
        if self._ended:
            await asyncio.sleep(_RECHECK_ENDED)
        else:
            self._has_ended.clear()

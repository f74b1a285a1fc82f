"""Builds all of discovery, for the milter process or, if that is not running, for `discover`."""

import contextlib
import fcntl
from collections.abc import AsyncIterator

from idmx_milter.config.live import LiveConfig
from idmx_milter.discovery import store
from idmx_milter.discovery.cache import Cache
from idmx_milter.discovery.capabilities import CapabilityStore
from idmx_milter.discovery.discovery import Discovery
from idmx_milter.discovery.explanation import Explainer
from idmx_milter.discovery.feed import Feed
from idmx_milter.discovery.finder import Finder
from idmx_milter.discovery.lanes import Lanes
from idmx_milter.discovery.routes import Routes
from idmx_milter.net.https import Https
from idmx_milter.postfix.routing.cache import PostfixRouting
from idmx_milter.postfix.settings.snapshot import SnapshotWatcher
from idmx_milter.runtime.recovery import RecoveringDatabase


class DiscoveryParts:
    def __init__(self, live: LiveConfig, watcher: SnapshotWatcher) -> None:
        config = live.current
        self.database = database = RecoveringDatabase(store.store_path(config), store.MIGRATIONS)
        self.cache = cache = Cache(config.outbound_dir / "cache")
        self.https = https = Https(config.outbound.ca_file)
        self.lanes = Lanes(watcher.snapshot.settings.queue_directory)
        self.feed = Feed()
        self.routes = Routes(live, self.lanes, self.feed)
        self.routing = PostfixRouting(live)
        self.capabilities = CapabilityStore(https, cache, database, config.outbound.request_timeout)
        self.discovery = Discovery(
            live, watcher, self.routing, database, Finder(cache, database), self.routes, https
        )
        self.explainer = Explainer(self.discovery, self.capabilities, database)


@contextlib.asynccontextmanager
async def open_discovery(
    live: LiveConfig, watcher: SnapshotWatcher, wait: bool = True
) -> AsyncIterator[DiscoveryParts]:
    """One process at a time writes routes. Another waits, or gets BlockingIOError."""
    with (watcher.snapshot.settings.socket_directory / "routes.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        parts = DiscoveryParts(live, watcher)
        yield parts
        await parts.database.close()
        parts.cache.close()

"""All of discovery, as the milter process and `discover` hold it."""

from dataclasses import dataclass

from idmx_milter.discovery.cache import Cache
from idmx_milter.discovery.capabilities import CapabilityStore
from idmx_milter.discovery.discovery import Discovery
from idmx_milter.discovery.explanation import Explainer
from idmx_milter.discovery.table import RoutesTable
from idmx_milter.net.https import Https
from idmx_milter.postfix.routing.cache import PostfixRouting
from idmx_milter.runtime.recovery import RecoveringDatabase


@dataclass(frozen=True)
class DiscoveryParts:
    routing: PostfixRouting
    database: RecoveringDatabase
    cache: Cache
    table: RoutesTable
    https: Https
    capabilities: CapabilityStore
    discovery: Discovery
    explainer: Explainer

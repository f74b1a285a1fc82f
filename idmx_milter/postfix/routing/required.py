"""What keeps Postfix from giving us all mail for the domains in `outbound.require`."""

from collections.abc import Collection, Iterator

from idmx_milter.config.model import Outbound
from idmx_milter.postfix.routing.hosting import keys_of
from idmx_milter.postfix.routing.rulings import Obstacle, rule_on
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.protocol.domain import Domain, spellings
from idmx_milter.protocol.text import sanitize

_START = "inline:{"


def static_routes(required: Collection[Domain]) -> list[str]:
    """The table, if one is needed, that routes them while our daemons are down."""
    entries = (f"{key}={names.route_for(d)}" for d in sorted(required) for key in spellings(d))
    return [_START + ",".join(entries) + "}"] if required else []


def conflicts(outbound: Outbound, postfix: PostfixSnapshot) -> Iterator[str]:
    """Blocks."""
    required = outbound.rollout.required
    rulings = rule_on(sorted(required), postfix, outbound.override_relayhost) if required else {}
    for domain, ruling in rulings.items():
        tls = None if domain in outbound.despite_tls_policy else ruling.tls
        if ruling.obstacle in (Obstacle.ROUTE, Obstacle.RELAY, Obstacle.CONFLICT):
            yield f"outbound.require names {domain}, but {ruling.reason}"
        elif tls and not (tls.names or tls.dnssec_suffices):
            yield (
                f"outbound.require names {domain}, but {ruling.reason}, which no endpoint can"
                " meet unless outbound.despite_tls_policy names the domain too"
            )
    readable = [d for d, r in rulings.items() if r.obstacle not in (Obstacle.ROUTE, Obstacle.DOUBT)]
    yield from _routes_by_address(readable, postfix)
    if postfix.queue_routing.items(names.ROUTES_HOOK)[:-1] != static_routes(required):
        yield "outbound.require is not what Postfix was last given; run 'postfix-idmx setup'"


def _routes_by_address(domains: Collection[Domain], postfix: PostfixSnapshot) -> Iterator[str]:
    """Postfix asks for the address before the domain, and so never comes to our entry."""
    tables = postfix.routing.items("transport_maps") if domains else []
    spelled = {key: domain for domain in domains for key in spellings(domain)}
    listed = (key for table in tables for key in keys_of(postfix, table) or () if "@" in key)
    addresses = [*(f"someone@{key}" for key in spelled), *listed]
    asked = {a: domain for a in addresses if (domain := spelled.get(a.rpartition("@")[2].lower()))}
    for address, route in postfix.lookup(tables, asked).items():
        entry = sanitize(f"transport_maps has your own route for {address}: {route}", 400)
        yield f"outbound.require names {asked[address]}, but {entry}"

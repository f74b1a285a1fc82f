"""What keeps Postfix from giving us all mail for the domains in `outbound.require`."""

from collections.abc import Collection, Iterator

from idmx_milter.postfix.routing.rulings import Obstacle, rule_on
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.protocol.domain import Domain, spellings

_START = "inline:{"


def static_routes(required: Collection[Domain]) -> list[str]:
    """The table, if one is needed, that routes them while our daemons are down."""
    entries = (f"{key}={names.route_for(d)}" for d in sorted(required) for key in spellings(d))
    return [_START + ",".join(entries) + "}"] if required else []


def conflicts(
    required: Collection[Domain], postfix: PostfixSnapshot, override_relayhost: bool
) -> Iterator[str]:
    """Blocks."""
    rulings = rule_on(sorted(required), postfix, override_relayhost) if required else {}
    for domain, ruling in rulings.items():
        if ruling.obstacle in (Obstacle.ROUTE, Obstacle.RELAY, Obstacle.CONFLICT):
            yield f"outbound.require names {domain}, but {ruling.reason}"
    if postfix.queue_routing.items(names.ROUTES_HOOK)[:-1] != static_routes(required):
        yield "outbound.require is not what Postfix was last given; run 'postfix-idmx setup'"

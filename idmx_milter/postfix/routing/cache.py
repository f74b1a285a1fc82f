"""Postfix's routing decisions for a running daemon, with few `postmap` processes."""

from collections.abc import Mapping, Sequence

from idmx_milter.config.live import LiveConfig
from idmx_milter.postfix.routing.rulings import Ruling, rule_on
from idmx_milter.postfix.routing.sender_routes import (
    SmtpRoute,
    has_sender_tables,
    route_without_tables,
    routes_of,
)
from idmx_milter.postfix.routing.verp import unexpanded
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.settings.threads import ask_tables
from idmx_milter.protocol.domain import Domain
from idmx_milter.runtime.caches import BatchCache

_LIFETIME = 10  # tables such as SQL change without a file that shows it


class PostfixRouting:
    def __init__(self, config: LiveConfig) -> None:
        self._config = config
        self._asked_under: tuple[PostfixSnapshot, bool] | None = None

    async def ruling(self, domain: Domain, postfix: PostfixSnapshot, fresh: bool = False) -> Ruling:
        self._follow(postfix)
        return await self._rulings.get(domain, fresh)

    async def rulings(
        self, domains: list[Domain], postfix: PostfixSnapshot
    ) -> Mapping[Domain, Ruling]:
        """Always fresh."""
        override = self._config.current.outbound.override_relayhost
        return await ask_tables(lambda: rule_on(domains, postfix, override))

    async def route_of(
        self, sender: str, recipients: Sequence[str], postfix: PostfixSnapshot
    ) -> SmtpRoute:
        """`recipients` are those of a delivery from the queue, where VERP may have acted.

        Raises PostfixError if a table cannot be read.
        """
        usual = route_without_tables(postfix)
        if not has_sender_tables(postfix.routing):
            return usual
        self._follow(postfix)
        routes, delimiters = self._routes, postfix.settings["verp_delimiter_filter"]
        originals = unexpanded(sender, recipients[0], delimiters) if len(recipients) == 1 else []
        # Only Postfix knows whether it was VERP, so a route for any of these counts.
        for each in (*originals, sender):
            if (route := await routes.get(each)) != usual:
                return route
        return usual

    def _follow(self, postfix: PostfixSnapshot) -> None:
        """What was answered under other settings is forgotten."""
        basis = (postfix, self._config.current.outbound.override_relayhost)
        if basis != self._asked_under:
            self._asked_under = basis
            self._rulings: BatchCache[Domain, Ruling] = BatchCache(
                lambda domains: self.rulings(domains, postfix), _LIFETIME
            )
            self._routes: BatchCache[str, SmtpRoute] = BatchCache(
                lambda senders: ask_tables(lambda: routes_of(senders, postfix)), _LIFETIME
            )

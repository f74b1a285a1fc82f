"""Which lookups get a route. It is all in memory, and does no I/O."""

import contextlib
from collections.abc import Collection, Iterable

from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.mailbox import Mailbox


class Table:
    """While the milter lives, it names the domains. Without it, only committed mail has a route."""

    def __init__(self) -> None:
        self._domains: set[Domain] = set()
        self._committed: set[str] | None = None

    def follow_milter(self, domains: set[Domain]) -> None:
        self._domains, self._committed = domains, None

    def hold_only(
        self, committed: Iterable[tuple[Domain, str]], whole_domains: bool = False
    ) -> None:
        """Each recipient, with its domain, for whom SMTP could double a message."""
        pairs = list(committed)
        self._domains = {domain for domain, _ in pairs}
        self._committed = None if whole_domains else {to.casefold() for _, to in pairs}

    def routes(self, domain: Domain, addresses: Collection[str]) -> bool:
        """`addresses` are those that Postfix asked about just before it came to their domain."""
        if domain not in self._domains:
            return False
        if self._committed is None or not addresses:
            return True
        with contextlib.suppress(ValueError):
            names = (str(Mailbox.from_smtp(address)).casefold() for address in addresses)
            return not self._committed.isdisjoint(names)
        return True

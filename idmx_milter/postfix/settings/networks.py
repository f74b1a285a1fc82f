"""`mynetworks`: the clients that Postfix trusts."""

import functools
import ipaddress
import logging
from collections.abc import Callable

from idmx_milter.postfix.settings.instance import PostfixError
from idmx_milter.postfix.settings.syntax import is_table, with_files_read

log = logging.getLogger(__name__)

Lookup = Callable[[list[str], list[str]], dict[str, str]]


class Networks:
    def __init__(self, entries: list[str], lookup: Lookup) -> None:
        self._lookup = lookup
        try:
            self._entries = with_files_read(entries)
        except OSError as error:
            log.warning("mynetworks cannot be read, so the bridge takes it for empty: %s", error)
            self._entries = []
        self._match = functools.lru_cache(4096)(self._first_match)

    def trusts(self, address: str) -> bool:
        """Blocks if the list has a table. In any doubt the answer is no."""
        try:
            return self._match(address)
        except (ValueError, PostfixError):
            return False

    def _first_match(self, address: str) -> bool:
        client = ipaddress.ip_address(address)
        for entry in self._entries:
            pattern = entry.lstrip("!")
            wanted = (len(entry) - len(pattern)) % 2 == 0
            if is_table(pattern):
                matches = bool(self._lookup([pattern], [address]))
            else:
                try:
                    network = ipaddress.ip_network(pattern.replace("[", "").replace("]", ""))
                    matches = client in network
                except ValueError:
                    matches = not wanted  # a host name or a negated file might exclude it
            if matches:
                return wanted
        return False

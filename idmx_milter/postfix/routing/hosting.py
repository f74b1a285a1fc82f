"""The domains that Postfix hosts: those with mailboxes or aliases here, and those it relays to."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from idmx_milter.postfix.settings.instance import PostfixError
from idmx_milter.postfix.settings.snapshot import DOMAIN_LISTS, PostfixSnapshot
from idmx_milter.postfix.settings.syntax import is_table, table_type, with_files_read, without_proxy
from idmx_milter.protocol.domain import Domain, spellings, typed_domain

_LISTABLE_TYPES = ("btree", "cdb", "dbm", "hash", "inline", "lmdb", "sdbm", "texthash")
_PRIVATE_SUFFIXES = ("localhost", "localdomain", "local")


@dataclass(frozen=True)
class DomainListing:
    domains: list[Domain]  # only those that can have records in the public DNS
    unlistable: list[str]  # tables that may hold more
    relayed: frozenset[Domain] = frozenset()  # only in relay_domains, so perhaps somebody else's


def hosted(snapshot: PostfixSnapshot, domains: Collection[Domain]) -> set[Domain]:
    """Blocks, for one postmap on each table. Raises PostfixError and OSError."""
    found: set[Domain] = set()
    for name in DOMAIN_LISTS:
        undecided = {key: d for d in domains if d not in found for key in spellings(d)}
        # As in Postfix, the first entry that matches decides.
        for entry, includes in _entries(snapshot.routing.items(name)):
            if undecided and is_table(entry):
                matches = list(snapshot.lookup([entry], undecided))
            else:
                matches = [entry.lower()]
            for key in matches:
                if (domain := undecided.pop(key, None)) and includes:
                    found.add(domain)
    return found


def list_hosted(snapshot: PostfixSnapshot) -> DomainListing:
    """Blocks. Raises OSError."""
    own: list[str] = []
    relayed: list[str] = []
    unlistable = []
    for parameter in DOMAIN_LISTS:
        names, excluded = relayed if parameter == "relay_domains" else own, set()
        for entry, includes in _entries(snapshot.routing.items(parameter)):
            keys = _domain_keys(snapshot, entry) if is_table(entry) else [entry]
            if not includes:
                excluded |= {key.lower() for key in keys or ()}
            elif keys is None:
                unlistable.append(entry)
            else:
                names += [key for key in keys if key.lower() not in excluded]
    only_relayed = frozenset(public_domains(relayed)).difference(public_domains(own))
    tables = list(dict.fromkeys(unlistable))
    return DomainListing(public_domains(own + relayed), tables, only_relayed)


def public_domains(names: Sequence[str]) -> list[Domain]:
    domains = []
    for name in names:
        with contextlib.suppress(ValueError):
            labels = (domain := typed_domain(name)).split(".")
            if labels[1:] and labels[0] != "localhost" and labels[-1] not in _PRIVATE_SUFFIXES:
                domains.append(domain)
    return list(dict.fromkeys(domains))


def _entries(items: list[str], includes: bool = True) -> Iterator[tuple[str, bool]]:
    """Each name or table of a match list, and whether a match means yes."""
    for item in with_files_read(items):
        if item.startswith("!"):
            yield from _entries([item[1:]], not includes)
        else:
            yield item, includes


def keys_of(snapshot: PostfixSnapshot, table: str) -> list[str] | None:
    """None if the table cannot be listed."""
    if table_type(table) not in _LISTABLE_TYPES:
        return None
    try:
        rows = snapshot.postfix.run("postmap", "-s", without_proxy(table), quiet_statuses=(0, 1))
    except PostfixError:
        return None
    return [row.partition("\t")[0] for row in rows.splitlines()]


def _domain_keys(snapshot: PostfixSnapshot, table: str) -> list[str] | None:
    if (keys := keys_of(snapshot, table)) is None:
        return None
    # In a table of addresses, `john.doe` may be a user. A domain has an address too.
    addressed = {key.rpartition("@")[2] for key in keys if "@" in key}
    return sorted(key for key in keys if key in addressed or not addressed)

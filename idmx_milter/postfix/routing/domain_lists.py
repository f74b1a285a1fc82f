"""Looks domains up in Postfix's lists and tables. Every function blocks."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.settings.syntax import is_table, with_files_read
from idmx_milter.protocol.domain import Domain, parents, spellings


def listed_in(
    parameter: str, domains: Sequence[Domain], snapshot: PostfixSnapshot
) -> Iterator[Domain]:
    """Exclusions with `!` are passed over, which errs towards leaving a domain to Postfix."""
    entries = [
        e for e in with_files_read(snapshot.routing.items(parameter)) if not e.startswith("!")
    ]

    def keys(domain: Domain) -> list[str]:
        if parameter != "relay_domains":
            return spellings(domain)
        dotless = parameter in snapshot.routing.items("parent_domain_matches_subdomains")
        return [key.lstrip(".") if dotless else key for key in with_parents(domain)]

    literal = {entry.lower() for entry in entries}
    yield from (domain for domain in domains if literal.intersection(keys(domain)))
    yield from first_hits(snapshot, list(filter(is_table, entries)), domains, keys)


def with_parents(domain: Domain) -> list[str]:
    written = spellings(domain)
    return written + [f".{parent}" for name in written for parent in parents(name)]


def first_hits(
    snapshot: PostfixSnapshot,
    tables: list[str],
    domains: Iterable[Domain],
    keys: Callable[[Domain], list[str]],
) -> dict[Domain, tuple[str, str]]:
    asked = {domain: keys(domain) for domain in domains} if tables else {}
    found = snapshot.lookup(tables, (key for listed in asked.values() for key in listed))
    hits = {
        domain: [(k, found[k]) for k in listed if k in found] for domain, listed in asked.items()
    }
    return {domain: listed[0] for domain, listed in hits.items() if listed}

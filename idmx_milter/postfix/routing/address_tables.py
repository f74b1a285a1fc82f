"""Looks addresses up in Postfix's tables, in the order of virtual(5). Every function blocks."""

from collections.abc import Collection, Iterator, Sequence

from idmx_milter.postfix.routing.domain_lists import listed_in
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.mailbox import unquote

# Postfix asks these about whole addresses only.
_PATTERN_TABLES = ("regexp:", "pcre:", "tcp:", "socketmap:", "cidr:")


def find_addresses(
    tables: Sequence[str], addresses: Collection[str], postfix: PostfixSnapshot
) -> dict[str, str]:
    """Each one's first entry: by address, without its extension, by user, then by domain."""
    if not (tables and addresses):
        return {}
    local = {postfix.routing.origin.lower(), *_delivered_locally(addresses, postfix)}
    delimiters = postfix.routing["recipient_delimiter"]
    keys = {address: list(_keys(address, local, delimiters)) for address in addresses}
    fixed = [t for t in tables if not t.removeprefix("proxy:").startswith(_PATTERN_TABLES)]
    found = postfix.lookup(fixed, (key for listed in keys.values() for key in listed))
    if len(fixed) < len(tables):
        found |= postfix.lookup(tables, addresses)
    hits = {address: [found[k] for k in listed if k in found] for address, listed in keys.items()}
    return {address: listed[0] for address, listed in hits.items() if listed}


def _delivered_locally(addresses: Collection[str], postfix: PostfixSnapshot) -> set[str]:
    domains = {Domain(address.rpartition("@")[2].lower()) for address in addresses}
    return set(listed_in("mydestination", list(domains), postfix))


def _keys(address: str, local_domains: set[str], delimiters: str) -> Iterator[str]:
    yield address
    user, at, domain = address.rpartition("@")
    if not at:
        return
    user = unquote(user)
    bare = min([user, *(user.partition(each)[0] or user for each in delimiters)], key=len)
    for each in (user, bare):
        yield from (f"{each}@{domain}", f'"{each}"@{domain}')[: 1 + (" " in each)]
    if domain.lower() in local_domains:
        yield from (user, bare)
    yield f"@{domain}"

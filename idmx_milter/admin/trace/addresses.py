"""One address is written in many ways: in any case, in quotes, with A-labels or U-labels."""

import functools

from idmx_milter.protocol.domain import spellings
from idmx_milter.protocol.mailbox import Mailbox


@functools.lru_cache(maxsize=4096)
def folded(address: str) -> str:
    """The same for all its spellings."""
    try:
        return str(Mailbox.from_smtp(address)).lower()
    except ValueError:
        return address.lower()


def spellings_of(address: str) -> set[str]:
    """Enough for a search that disregards the case of ASCII letters only."""
    try:
        mailbox = Mailbox.from_smtp(address)
    except ValueError:
        return {address}
    return {
        f"{local_case(mailbox.local)}@{domain_case(domain)}"
        for domain in spellings(mailbox.domain)
        for local_case in (str, str.lower, str.upper, str.title)
        for domain_case in (str, str.upper, str.title)
    } | {address}

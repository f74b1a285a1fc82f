"""Domain names. Inside the program a domain is lower-case A-labels with no final dot."""

import re
from typing import NewType

import idna

from idmx_milter.protocol.text import sanitize

Domain = NewType("Domain", str)

MAX_LENGTH = 253
# RFC 5321 §4.1.2: sub-domain = Let-dig [Ldh-str]. A last label of digits alone is an address.
_LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST_NAME = re.compile(rf"(?:{_LABEL}\.)*(?![0-9]+\Z){_LABEL}")


def parse_domain(text: str) -> Domain:
    """A domain as IDMX carries it: host-name syntax in A-labels (delivery §3.1)."""
    if len(text) > MAX_LENGTH or not _HOST_NAME.fullmatch(text):
        raise ValueError(f"'{sanitize(text, 80)}' is not a domain name")
    return Domain(text.lower())


def typed_domain(text: str) -> Domain:
    """A domain as people and Postfix write it: any case, U-labels, a final dot."""
    name = text.strip()
    if not name.isascii() and len(name) <= MAX_LENGTH:
        try:
            name = idna.encode(name, uts46=True).decode()
        except UnicodeError:
            raise ValueError(f"'{sanitize(text, 80)}' is not a domain name") from None
    return parse_domain(name.removesuffix("."))


def spellings(domain: Domain) -> list[str]:
    """The A-label form and, for an internationalised name, the U-label form."""
    if "xn--" in domain:
        try:
            return list(dict.fromkeys([domain, idna.decode(domain)]))
        except UnicodeError:
            pass
    return [domain]


def parents(name: str) -> list[str]:
    """`b.c` and `c` for `a.b.c`."""
    labels = name.split(".")
    return [".".join(labels[start:]) for start in range(1, len(labels))]


def is_within(name: str, domain: str) -> bool:
    return name == domain or name.endswith("." + domain)

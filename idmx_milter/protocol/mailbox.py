"""Mailboxes (delivery §3.1)."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from idmx_milter.protocol.domain import Domain, parse_domain, typed_domain

MAX_LOCAL_OCTETS = 64
_LONGEST_SPELLING = 2 * MAX_LOCAL_OCTETS + 2  # in quotes, with every character escaped

# UTF8-non-ascii, without the C1 controls
_NON_ASCII = "\u00a0-\ud7ff\ue000-\U0010ffff"
# Dot-string = Atom *("." Atom)
_ATOM = rf"[A-Za-z0-9!#$%&'*+/=?^_`{{|}}~{_NON_ASCII}-]+"
_DOT_STRING = re.compile(rf"{_ATOM}(?:\.{_ATOM})*")
# Quoted-string = DQUOTE *(qtextSMTP / quoted-pairSMTP) DQUOTE
_QUOTED_STRING = re.compile(rf'"(?:[ !#-\[\]-~{_NON_ASCII}]|\\[ -~])*"')


@dataclass(frozen=True, slots=True)
class Mailbox:
    local: str  # in minimal form
    domain: Domain
    written: str = field(compare=False)  # as it was given, for results and replies

    def __str__(self) -> str:
        return f"{self.local}@{self.domain}"

    @classmethod
    def parse(cls, text: str) -> "Mailbox":
        """A mailbox from an envelope, which must be in minimal form."""
        mailbox = cls._split(text, parse_domain)
        if mailbox.local != text.rpartition("@")[0]:
            raise ValueError("the local part is not in minimal form")
        return mailbox

    @classmethod
    def from_smtp(cls, text: str) -> "Mailbox":
        """A mailbox from an SMTP path without its brackets, brought into IDMX's form."""
        mailbox = cls._split(text, typed_domain)
        if (domain := text.rpartition("@")[2]) != domain.strip():
            raise ValueError("the domain has white space around it")
        return mailbox

    @classmethod
    def _split(cls, text: str, read_domain: Callable[[str], Domain]) -> "Mailbox":
        local, at, domain = text.rpartition("@")
        if not at:
            raise ValueError("the address has no @")
        if len(local) <= _LONGEST_SPELLING and not _DOT_STRING.fullmatch(local):
            if not _QUOTED_STRING.fullmatch(local):
                raise ValueError("the local part is neither a dot-string nor a quoted string")
            local = _minimal(unquote(local))
        if len(local) > _LONGEST_SPELLING or len(local.encode()) > MAX_LOCAL_OCTETS:
            raise ValueError(f"the local part is longer than {MAX_LOCAL_OCTETS} octets")
        return cls(local, read_domain(domain), text)


def unquote(local: str) -> str:
    """What a local part says once its quoting is removed."""
    return re.sub(r"\\(.)", r"\1", local[1:-1]) if local.startswith('"') else local


def _minimal(content: str) -> str:
    if _DOT_STRING.fullmatch(content):
        return content
    return '"' + re.sub(r'["\\]', r"\\\g<0>", content) + '"'

"""The name of a key in DNS (signing §2.4)."""

import re
from dataclasses import dataclass

from idmx_milter.protocol.domain import MAX_LENGTH, Domain, parse_domain
from idmx_milter.protocol.text import sanitize

_SELECTOR = re.compile(r"[a-z0-9_-]{1,63}(?:\.[a-z0-9_-]{1,63})*")


@dataclass(frozen=True, slots=True)
class KeyId:
    selector: str
    domain: Domain

    def __post_init__(self) -> None:
        if not _SELECTOR.fullmatch(self.selector) or len(str(self)) > MAX_LENGTH:
            raise ValueError(f"'{sanitize(self.selector, 80)}' is not a selector such as 's1'")

    def __str__(self) -> str:
        return f"{self.selector}._idmxkey.{self.domain}"

    @classmethod
    def parse(cls, text: str) -> "KeyId":
        selector, marker, domain = text.partition("._idmxkey.")
        if not marker or text != text.lower():
            raise ValueError("keyid must be <selector>._idmxkey.<domain> in lower case")
        return cls(selector, parse_domain(domain))

"""The capabilities document (capabilities §3 to §5)."""

import re
from dataclasses import asdict, dataclass
from typing import Any

from idmx_milter.protocol import documents

CAPABILITIES_PATH = "/v1/capabilities"
VERSION = "v1"
MESSAGE_SIZE_FLOOR = 26_214_400
RECIPIENTS_FLOOR = 100
RECOMMENDED_PIN_AGE = 604_800
MAX_PIN_AGE = 31_557_600
DEFAULT_CACHE_AGE = 3600
MAX_CACHE_AGE = 86_400


@dataclass(frozen=True, slots=True)
class Capabilities:
    max_message_size: int
    max_recipients: int = RECIPIENTS_FLOOR
    discovery_pin_max_age: int = 0
    versions: tuple[str, ...] = (VERSION,)
    abuse_contact: str | None = None

    def encode(self) -> bytes:
        return documents.encode({k: v for k, v in asdict(self).items() if v is not None})

    @classmethod
    def parse(cls, body: bytes) -> "Capabilities":
        """Raises ValueError for a document that §5 calls invalid."""
        document = documents.decode_object(body)
        versions = document.get("versions", [VERSION])
        if not isinstance(versions, list) or not all(isinstance(v, str) for v in versions):
            raise ValueError("versions is not an array of strings")
        if not isinstance(document.get("abuse_contact", ""), str):
            raise ValueError("abuse_contact is not a string")
        return cls(
            _integer(document, "max_message_size", None, least=0),
            _integer(document, "max_recipients", RECIPIENTS_FLOOR, least=1),
            min(_integer(document, "discovery_pin_max_age", 0, least=0), MAX_PIN_AGE),
            tuple(versions),
            document.get("abuse_contact"),
        )


def _integer(document: dict[str, Any], name: str, default: int | None, least: int) -> int:
    value = document.get(name, default)
    if type(value) is not int or value < least:
        raise ValueError(f"{name} is not an integer of at least {least}")
    return value


def cache_lifetime(cache_control: str, age: float = 0) -> float:
    """How long a copy may still be used (§4; RFC 9111 §4.2)."""
    directives = [directive.strip() for directive in cache_control.lower().split(",")]
    if "no-store" in directives or "no-cache" in directives:
        return 0
    ages = [m[1] for d in directives if (m := re.fullmatch(r'max-age="?([0-9]{1,20})"?', d))]
    return max(0, min(int(ages[0]) if ages else DEFAULT_CACHE_AGE, MAX_CACHE_AGE) - age)

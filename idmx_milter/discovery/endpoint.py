"""Where a domain takes IDMX mail."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Endpoint:
    target: str
    port: int = 443
    hints: tuple[str, ...] = ()  # addresses to use when the target has none in DNS

    def __str__(self) -> str:
        return f"{self.target}:{self.port}"


@dataclass(frozen=True)
class Advertisement:
    """A domain's SVCB result. Pins store it, so its JSON form is a stored format."""

    endpoints: tuple[Endpoint, ...]  # in the order to try them; empty if it has no IDMX
    validated: bool = False  # every answer on the way was validated by DNSSEC

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Advertisement":
        endpoints = (
            Endpoint(e["target"], e["port"], tuple(e["hints"])) for e in stored["endpoints"]
        )
        return cls(tuple(endpoints), stored["validated"])

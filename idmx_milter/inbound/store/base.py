"""Where idempotency records and rate counters are kept."""

import zlib
from dataclasses import dataclass
from typing import Protocol

RETENTION = 8 * 86_400  # delivery §4 asks for 7 days; the eighth is for clocks that differ
RATE_WINDOW = 60
_WORTH_COMPRESSING = 256


class StoreError(Exception):
    """The store cannot be reached, read or written."""


class Taken(Exception):
    """Another request is working under this key."""


@dataclass(frozen=True, slots=True)
class Record:
    sha256: bytes  # of the request
    response: bytes  # a JSON object

    @property
    def packed_response(self) -> bytes:
        """The results of many recipients are nearly alike. A short response stays as it is."""
        if len(self.response) < _WORTH_COMPRESSING:
            return self.response
        return zlib.compress(self.response)

    @classmethod
    def unpack(cls, sha256: bytes, packed_response: bytes) -> "Record":
        """No zlib stream starts with a brace (RFC 1950 §2.2)."""
        if packed_response.startswith(b"{"):
            return cls(sha256, packed_response)
        try:
            return cls(sha256, zlib.decompress(packed_response))
        except zlib.error as error:
            raise StoreError(f"a record is damaged: {error}") from None


class Store(Protocol):
    """A `name` is a signing domain and an idempotency key. Methods raise StoreError."""

    async def claim(self, name: str) -> Record | None:
        """The record, if there is one. If not, other bridges get Taken until it is released."""

    async def confirm(self, name: str) -> None:
        """Raises Taken if the claim was lost meanwhile."""

    async def save(self, name: str, record: Record) -> None:
        """Durably replaces the claim with its record."""

    async def release(self, name: str) -> None:
        """Ends a claim that has no record. Never fails."""

    async def count(self, counter: str, more: int) -> tuple[int, int]:
        """Adds to a counter that lasts RATE_WINDOW. Returns it and the seconds that it has left."""

    async def fill(self, size_limit: int) -> float:
        """How much of its room is in use; 1 is all. Records can still be saved beyond that."""

    async def maintain(self) -> None:
        """Call this every second or two."""

    async def aclose(self) -> None: ...

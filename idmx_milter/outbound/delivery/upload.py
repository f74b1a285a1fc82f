"""The bytes of one request."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass

from idmx_milter.protocol.body import Framing
from idmx_milter.runtime.spool import Spool


@dataclass(frozen=True, slots=True)
class RequestBody:
    framing: Framing
    head: bytes
    spool: Spool

    @property
    def size(self) -> int:
        return len(self.framing.head) + len(self.head) + self.spool.size + len(self.framing.tail)

    async def digest_and_content(
        self, progress: Callable[[], None]
    ) -> tuple[bytes, bytes | AsyncIterator[bytes]]:
        """A large body is read twice, and never held in memory."""
        if self.spool.in_memory:
            whole = b"".join(self._pieces())
            return hashlib.sha256(whole).digest(), whole
        return await asyncio.to_thread(self._sha256), self._stream(progress)

    def _pieces(self) -> Iterator[bytes]:
        yield self.framing.head + self.head
        yield from self.spool.chunks()
        yield self.framing.tail

    def _sha256(self) -> bytes:
        digest = hashlib.sha256()
        for piece in self._pieces():
            digest.update(piece)
        return digest.digest()

    async def _stream(self, progress: Callable[[], None]) -> AsyncIterator[bytes]:
        for piece in self._pieces():
            yield piece
            progress()

"""The last milter of idmx-in. It puts our Authentication-Results back if an earlier one took it.

rspamd removes such fields whoever wrote them, and OpenDKIM those in its own name. Nothing in
Postfix but a milter can add a field after the milters have run.
"""

import asyncio
import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path

from idmx_milter.runtime.daemon import listen_for_postfix
from idmx_milter.runtime.spool import Spool

_RESULTS = b"Authentication-Results"
_NEGOTIATION = struct.Struct("!III")  # version, actions, protocol steps
_ADD_HEADERS = 0x01
# All SMFIP_NO… bits but that for header fields, and SMFIP_NR_HDR: one reply for each message.
_HEADER_ONLY = 0x3DF


class ResultKeeper:
    def __init__(self) -> None:
        self._results: dict[bytes, bytes] = {}  # of messages under way, by our Received field
        self._server: asyncio.Server | None = None

    @contextlib.contextmanager
    def watching(self, content: Spool) -> Iterator[None]:
        """`content` starts with our two fields, each on one line."""
        lines = next(content.chunks()).split(b"\n", 2)[:2]
        received, results = (line.rstrip().partition(b": ")[2] for line in lines)
        self._results[received] = results
        try:
            yield
        finally:
            self._results.pop(received, None)

    async def listen(self, path: Path) -> None:
        """One round of a chore: the socket's directory may be made, or made again, at any time."""
        if not (self._server and path.exists()):
            listener = listen_for_postfix(path)
            if self._server:
                self._server.close()
            serve = asyncio.get_running_loop().create_unix_server
            self._server = await serve(lambda: _MilterSession(self._results), sock=listener)


class _MilterSession(asyncio.Protocol):
    def __init__(self, results: dict[bytes, bytes]) -> None:
        self._results = results
        self._buffer = bytearray()
        self._missing: bytes | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._write = transport.write  # type: ignore[attr-defined]

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= (end := 4 + int.from_bytes(buffer[:4])):
            packet = bytes(buffer[4:end])
            del buffer[:end]
            if replies := self._replies(packet[:1], packet[1:]):
                self._write(b"".join(len(reply).to_bytes(4) + reply for reply in replies))

    def _replies(self, command: bytes, data: bytes) -> list[bytes]:
        match command:
            case b"O":
                return [b"O" + _NEGOTIATION.pack(6, _ADD_HEADERS, _HEADER_ONLY)]
            case b"L":
                name, _, value = data[:-1].partition(b"\0")
                if name == b"Received" and value in self._results:
                    self._missing = self._results[value]
                elif name == _RESULTS and value == self._missing:
                    self._missing = None
            case b"A":
                self._missing = None
            case b"E":
                missing, self._missing = self._missing, None
                at_top = b"i\0\0\0\0%s\0%s\0"
                return [at_top % (_RESULTS, missing), b"c"] if missing else [b"c"]
        return []

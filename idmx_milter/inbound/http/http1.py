"""One HTTP/1.1 connection, which only a proxy may deliver by."""

import asyncio
import contextlib

import h11

from idmx_milter.inbound.http.exchange import (
    LINGER,
    MAX_HEADER_BLOCK,
    READ_SIZE,
    RESPONSE_WITHIN,
    Respond,
)
from idmx_milter.inbound.request import Incoming


class Http1:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, respond: Respond
    ) -> None:
        self._reader, self._writer, self._respond = reader, writer, respond
        self._h11 = h11.Connection(h11.SERVER, MAX_HEADER_BLOCK)
        self._winding_down = False

    async def run(self, start: bytes) -> None:
        self._h11.receive_data(start)
        with contextlib.suppress(h11.ProtocolError):
            while isinstance(request := await self._next(), h11.Request):
                await self._serve(request)
                self._h11.start_next_cycle()  # raises unless both sides may go on

    def wind_down(self) -> None:
        self._winding_down = True
        if self._h11.their_state is h11.IDLE:
            self._writer.close()

    async def _serve(self, request: h11.Request) -> None:
        head = request.method, request.target, request.headers
        incoming = Incoming(*head, self._read, self._is_connected, http2=False)
        status, fields, body = await self._respond(incoming)
        last = [(b"connection", b"close")] if self._winding_down else []
        self._send(h11.Response(status_code=status, headers=fields + last))
        self._send(h11.Data(body))
        self._send(h11.EndOfMessage())
        async with asyncio.timeout(RESPONSE_WITHIN):
            await self._writer.drain()
        async with asyncio.timeout(LINGER):
            while await self._read():
                pass

    def _is_connected(self) -> bool:
        return not (self._reader.at_eof() or self._writer.is_closing())

    async def _read(self) -> bytes:
        if self._h11.they_are_waiting_for_100_continue:
            self._send(h11.InformationalResponse(status_code=100, headers=[]))
        with contextlib.suppress(h11.ProtocolError, OSError):
            while self._h11.their_state is h11.SEND_BODY:
                if isinstance(event := await self._next(), h11.Data):
                    return bytes(event.data)
        return b""

    async def _next(self) -> object:
        while (event := self._h11.next_event()) is h11.NEED_DATA:
            self._h11.receive_data(await self._reader.read(READ_SIZE))
        return event

    def _send(self, event: h11.Event) -> None:
        if (data := self._h11.send(event)) and not self._writer.is_closing():
            self._writer.write(data)

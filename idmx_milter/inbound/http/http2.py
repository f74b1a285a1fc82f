"""One HTTP/2 connection (RFC 9113). jh2 keeps its state; this moves the bytes."""

import asyncio
import contextlib
import re
from collections.abc import Callable

from jh2 import events
from jh2.config import H2Configuration
from jh2.connection import H2Connection
from jh2.errors import ErrorCodes
from jh2.exceptions import DenialOfServiceError, ProtocolError
from jh2.hyperframe.frame import GoAwayFrame
from jh2.settings import SettingCodes, Settings

from idmx_milter.inbound.http.exchange import (
    LINGER,
    MAX_HEADER_BLOCK,
    READ_SIZE,
    RESPONSE_WITHIN,
    Respond,
    Response,
)
from idmx_milter.inbound.request import Incoming, Read

MAX_STREAMS = 100
_MAX_FRAME = 64 * 1024
_CONNECTION_WINDOW = 8 * 1024 * 1024
_SETTINGS = {
    # Each upload may have a window's worth in memory, and moves one window in a round trip.
    # This size moves 25 MiB in eight, and keeps twenty large uploads within 150 MiB.
    SettingCodes.INITIAL_WINDOW_SIZE: 3328 * 1024,
    SettingCodes.MAX_FRAME_SIZE: _MAX_FRAME,
    SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
    SettingCodes.MAX_HEADER_LIST_SIZE: MAX_HEADER_BLOCK,
}
_CONFIGURATION = H2Configuration(
    client_side=False,
    normalize_inbound_headers=False,
    normalize_outbound_headers=False,
    validate_outbound_headers=False,
)
# Frames that neither bring data nor get a response. Floods consist of those.
_MOST_IDLE_FRAMES = 1000
_KNOWN_SETTINGS = frozenset(SettingCodes)
_HEADER_TABLE = 4096
# §6.5.2. jh2's are a browser's.
_DEFAULTS = {
    SettingCodes.HEADER_TABLE_SIZE: _HEADER_TABLE,
    SettingCodes.INITIAL_WINDOW_SIZE: 65_535,
}
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")  # §8.2.1, which jh2 does not check


class _State(H2Connection):  # type: ignore[misc]
    MAX_CLOSED_STREAMS = 10 * MAX_STREAMS  # that it remembers


class _ClientSettings(Settings):  # type: ignore[misc]
    """Without those that would let a client choose how much jh2 remembers."""

    def __setitem__(self, key: SettingCodes | int, value: int) -> None:
        if key == SettingCodes.HEADER_TABLE_SIZE:
            value = min(value, _HEADER_TABLE)
        if key in _KNOWN_SETTINGS:
            super().__setitem__(key, value)


class _Body(asyncio.StreamReader):
    unread = 0
    complete = False
    cancelled = False


class Http2:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, respond: Respond
    ) -> None:
        self._reader, self._writer, self._respond = reader, writer, respond
        self._bodies: dict[int, _Body] = {}  # by stream, for as long as its task runs
        self._tasks: set[asyncio.Task[None]] = set()
        self._may_send = asyncio.Event()
        self._last_request_seen = False
        self._idle_frames = self._unparsed = 0
        self._h2 = _State(_CONFIGURATION)
        self._h2.local_settings = Settings(client=False, initial_values=_DEFAULTS | _SETTINGS)
        self._h2.remote_settings = _ClientSettings(client=True, initial_values=_DEFAULTS)
        self._h2.max_inbound_frame_size = _MAX_FRAME
        self._h2.initiate_connection()
        self._h2.increment_flow_control_window(_CONNECTION_WINDOW - 65_535)

    async def run(self, start: bytes) -> None:
        """Until the connection ends. Requests go on without it, so that a retry finds a record."""
        try:
            self._h2.receive_data(start)
            self._flush()
            while data := await self._reader.read(READ_SIZE):
                self._receive(data)
                await self._writer.drain()
                if len(data) == READ_SIZE:
                    await asyncio.sleep(0)
        except ProtocolError as error:
            self._close(error.error_code)
        finally:
            self._close()
            self._may_send.set()
            for body in self._bodies.values():
                body.feed_eof()

    def wind_down(self) -> None:
        """§6.8: whatever the client sent before it saw the GOAWAY comes before our PING's ACK."""
        with contextlib.suppress(ProtocolError):
            self._h2.ping(b"shutdown")
            # jh2's own GOAWAY would end the streams under way.
            self._flush(GoAwayFrame(0, last_stream_id=2**31 - 1).serialize())

    def _receive(self, data: bytes) -> None:
        for event in (happened := self._h2.receive_data(data)):
            self._handle(event)
        self._unparsed = 0 if self._flush() or happened else self._unparsed + len(data)
        if (
            self._idle_frames > _MOST_IDLE_FRAMES
            or self._unparsed > 2 * _MAX_FRAME  # jh2 would collect 16 MiB before it objected
        ):
            raise DenialOfServiceError

    def _handle(self, event: events.Event) -> None:
        self._idle_frames += 1
        match event:
            case events.RequestReceived():
                self._begin(event.stream_id, event.headers)
            case events.DataReceived():
                kept = 0
                if body := self._bodies.get(event.stream_id):
                    body.feed_data(event.data)
                    body.unread += (kept := len(event.data))
                if event.data:
                    self._idle_frames = 0
                if dropped := event.flow_controlled_length - kept:
                    self._h2.acknowledge_received_data(dropped, event.stream_id)
            case events.StreamEnded() | events.StreamReset():
                if body := self._bodies.get(event.stream_id):
                    body.complete, body.cancelled = True, isinstance(event, events.StreamReset)
                    body.feed_eof()
                self._may_send.set()
            case events.WindowUpdated() | events.RemoteSettingsChanged():
                self._may_send.set()
            case events.PingAckReceived():
                self._last_request_seen = True
                self._close_if_done()
            case events.ConnectionTerminated():
                self._close()

    def _begin(self, stream: int, fields: list[tuple[bytes, bytes]]) -> None:
        if state := self._h2.streams.get(stream):
            # HAProxy ends a refused upload early, for which jh2 would end the whole connection.
            # It has no setting for that. Whoever reads the body checks its length.
            state._expected_content_length = None
        if _CONTROL.search(b"".join(name + value for name, value in fields)):
            self._reset(stream, ErrorCodes.PROTOCOL_ERROR)
        elif len(self._bodies) >= 2 * MAX_STREAMS:  # streams that the client resets still cost
            self._reset(stream, ErrorCodes.REFUSED_STREAM)
        else:
            self._bodies[stream] = _Body()
            self._tasks.add(task := asyncio.create_task(self._serve(stream, fields)))
            task.add_done_callback(self._tasks.discard)

    async def _serve(self, stream: int, fields: list[tuple[bytes, bytes]]) -> None:
        body, error = self._bodies[stream], ErrorCodes.INTERNAL_ERROR

        async def read() -> bytes:
            piece = await body.read(4 * READ_SIZE)
            body.unread -= len(piece)
            self._h2.acknowledge_received_data(len(piece), stream)
            self._flush()
            return piece

        def is_awaited() -> bool:
            return not (body.cancelled or self._writer.is_closing())

        try:
            if sum(len(name) + len(value) + 32 for name, value in fields) > MAX_HEADER_BLOCK:
                response = Response(431, [], b"")
            else:
                response = await self._respond(_incoming(fields, read, is_awaited))
            with contextlib.suppress(ProtocolError, TimeoutError):
                await self._send(stream, response)
                error, self._idle_frames = ErrorCodes.NO_ERROR, 0
                if not body.complete:
                    await self._linger(body)
        finally:
            del self._bodies[stream]
            if error or not body.complete:
                self._reset(stream, error)
            self._h2.acknowledge_received_data(body.unread, stream)
            self._flush()
            self._close_if_done()

    async def _send(self, stream: int, response: Response) -> None:
        rest, deadline = response.body, asyncio.get_running_loop().time() + RESPONSE_WITHIN
        fields = [(b":status", b"%d" % response.status), *response.fields]
        self._h2.send_headers(stream, fields, end_stream=not rest)
        while rest and not self._writer.is_closing():
            room = min(self._h2.local_flow_control_window(stream), self._h2.max_outbound_frame_size)
            if room > 0:
                self._h2.send_data(stream, rest[:room], end_stream=len(rest) <= room)
                rest = rest[room:]
            else:
                self._flush()
                self._may_send.clear()
                async with asyncio.timeout_at(deadline):
                    await self._may_send.wait()
        self._flush()

    async def _linger(self, body: _Body) -> None:
        """The other streams get back the room that this one takes, and it gets no more."""
        async with asyncio.timeout(LINGER):
            while piece := await body.read(READ_SIZE):
                body.unread -= len(piece)
                self._h2.increment_flow_control_window(len(piece))
                self._flush()

    def _reset(self, stream: int, error: ErrorCodes) -> None:
        with contextlib.suppress(ProtocolError):  # the client was first
            self._h2.reset_stream(stream, error)

    def _close_if_done(self) -> None:
        if self._last_request_seen and not self._bodies:
            self._close()

    def _close(self, error: ErrorCodes = ErrorCodes.NO_ERROR) -> None:
        """The GOAWAY tells the client that a request which crosses it was not processed."""
        self._h2.close_connection(error)
        self._flush()
        self._writer.close()

    def _flush(self, before: bytes = b"") -> bool:
        if (data := before + self._h2.data_to_send()) and not self._writer.is_closing():
            self._writer.write(data)
        return bool(data)


def _incoming(
    fields: list[tuple[bytes, bytes]], read: Read, is_awaited: Callable[[], bool]
) -> Incoming:
    named = dict(fields)
    plain = [field for field in fields if not field[0].startswith(b":")]
    if b"host" not in named:  # jh2 has seen that there is one of the two, and that they agree
        plain.append((b"host", named[b":authority"]))
    return Incoming(
        named[b":method"], named.get(b":path", b""), plain, read, is_awaited, http2=True
    )

"""What the HTTP/2 library leaves to us, against a client that sends frames as it is told."""

import asyncio
import contextlib
import socket

import hpack
from hyperframe import frame as frames

from idmx_milter.inbound.http.exchange import Response
from idmx_milter.inbound.http.http2 import MAX_STREAMS, Http2

POST = [(":method", "POST"), (":scheme", "https"), (":authority", "b.test"), (":path", "/")]
NO_ERROR, PROTOCOL_ERROR, REFUSED_STREAM, CANCEL = 0, 1, 7, 8


class Client:
    def __init__(self, reader, writer):
        self.reader, self.writer, self.encoder = reader, writer, hpack.Encoder()
        writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frames.SettingsFrame().serialize())

    def send(self, *sent):
        self.writer.write(b"".join(frame.serialize() for frame in sent))

    def begin(self, stream, *fields, end=False):
        flags = ["END_HEADERS", "END_STREAM"][: 1 + end]
        self.send(frames.HeadersFrame(stream, self.encoder.encode([*POST, *fields]), flags=flags))

    async def next(self, *kinds):
        while True:
            head = await self.reader.readexactly(9)
            frame, length = frames.Frame.parse_frame_header(memoryview(head))
            frame.parse_body(memoryview(await self.reader.readexactly(length)))
            if isinstance(frame, kinds):
                return frame


async def echo(incoming):
    body = b""
    while piece := await incoming.read():
        body += piece
    return Response(200, [], body)


async def refuse(_):
    return Response(401, [], b"no")


def talk(script, respond=echo):
    async def main():
        ours, theirs = socket.socketpair()
        server = Http2(*await asyncio.open_connection(sock=theirs), respond)
        running = asyncio.create_task(server.run(b""))
        client = Client(*await asyncio.open_connection(sock=ours))
        async with asyncio.timeout(60):
            await script(client, server)
            client.writer.transport.abort()
            with contextlib.suppress(OSError):
                await running

    asyncio.run(main())


def test_a_line_end_in_a_field_resets_only_its_stream():
    async def script(client, _):
        client.begin(1, ("idempotency-key", "a\r\nb"), end=True)
        client.begin(3, end=True)
        reset = await client.next(frames.RstStreamFrame, frames.HeadersFrame)
        assert (reset.stream_id, reset.error_code) == (1, PROTOCOL_ERROR)
        assert (await client.next(frames.HeadersFrame)).stream_id == 3

    talk(script)


def test_a_client_that_names_no_window_has_the_usual_one():
    async def script(client, _):
        client.send(frames.WindowUpdateFrame(0, 100_000))
        client.begin(1)
        client.send(frames.DataFrame(1, bytes(60_000)))
        client.send(frames.DataFrame(1, bytes(6000), flags=["END_STREAM"]))
        sizes = [len((await client.next(frames.DataFrame)).data) for _ in range(4)]
        assert sum(sizes) == 65_535

    talk(script)


def test_an_overlong_frame_is_not_waited_for():
    async def script(client, _):
        client.writer.write(b"\xff\xff\xff\0\0\0\0\0\1" + bytes(300_000))
        await client.next(frames.GoAwayFrame)

    talk(script)


def test_requests_that_the_client_resets_still_count():
    async def script(client, _):
        for stream in range(1, 4 * MAX_STREAMS, 2):
            client.begin(stream)
            client.send(frames.RstStreamFrame(stream, CANCEL))
        client.begin(999)
        reset = await client.next(frames.RstStreamFrame)
        assert (reset.stream_id, reset.error_code) == (999, REFUSED_STREAM)

    talk(script, lambda _: asyncio.Event().wait())


def test_a_response_waits_for_the_clients_window():
    async def script(client, _):
        client.send(frames.SettingsFrame(settings={frames.SettingsFrame.INITIAL_WINDOW_SIZE: 3}))
        client.begin(1)
        client.send(frames.DataFrame(1, b"Hello", pad_length=9, flags=["PADDED", "END_STREAM"]))
        assert (await client.next(frames.DataFrame)).data == b"Hel"
        client.send(frames.WindowUpdateFrame(1, 9))
        last = await client.next(frames.DataFrame)
        assert last.data == b"lo" and "END_STREAM" in last.flags

    talk(script)


def test_a_refused_upload_is_answered_and_then_stopped_and_its_room_is_returned():
    async def script(client, _):
        await client.next(frames.WindowUpdateFrame)
        client.begin(1)
        client.send(frames.DataFrame(1, bytes(1000)))
        assert (await client.next(frames.DataFrame, frames.RstStreamFrame)).data == b"no"
        room = await client.next(frames.WindowUpdateFrame)
        assert (room.stream_id, room.window_increment) == (0, 1000)
        assert (await client.next(frames.RstStreamFrame)).error_code == NO_ERROR

    talk(script, refuse)


def test_an_upload_that_a_proxy_ends_early_leaves_the_other_streams_alone():
    async def script(client, _):
        client.begin(1, ("content-length", "1000"))
        await client.next(frames.HeadersFrame)
        client.send(frames.DataFrame(1, b"short", flags=["END_STREAM"]))
        client.begin(3, end=True)
        assert (await client.next(frames.HeadersFrame, frames.GoAwayFrame)).stream_id == 3

    talk(script, refuse)


def test_a_request_that_crosses_the_goaway_is_answered():
    async def script(client, server):
        server.wind_down()
        await client.next(frames.GoAwayFrame)
        client.begin(1)
        ping = await client.next(frames.PingFrame)
        client.send(frames.PingFrame(0, ping.opaque_data, flags=["ACK"]))
        client.send(frames.DataFrame(1, b"late", flags=["END_STREAM"]))
        assert (await client.next(frames.DataFrame, frames.GoAwayFrame)).data == b"late"
        assert (await client.next(frames.GoAwayFrame)).last_stream_id == 1

    talk(script)


def test_a_body_ends_when_its_connection_does():
    async def respond(incoming):
        read.put_nowait(await incoming.read())
        read.put_nowait(await incoming.read())
        return await refuse(incoming)

    async def script(client, _):
        client.begin(1)
        client.send(frames.DataFrame(1, b"half"))
        assert await read.get() == b"half"
        client.writer.close()
        assert await read.get() == b""

    read = asyncio.Queue()
    talk(script, respond)

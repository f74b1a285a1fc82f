"""HTTP/1.1, as a proxy speaks it."""

import asyncio
import contextlib
import socket

from idmx_milter.inbound.http.exchange import Response
from idmx_milter.inbound.http.http1 import Http1

POST = b"POST /%s HTTP/1.1\r\nHost: b.test\r\nContent-Length: 5\r\n"


async def respond(incoming):
    body = b""
    while incoming.target == b"/echo" and (piece := await incoming.read()):
        body += piece
    return Response(200 if body else 401, [(b"content-length", b"%d" % len(body))], body)


def talk(script):
    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(TimeoutError):
            await Http1(reader, writer, respond).run(await reader.readexactly(3))

    async def main():
        ours, theirs = socket.socketpair()
        server = asyncio.create_task(serve(*await asyncio.open_connection(sock=theirs)))
        reader, writer = await asyncio.open_connection(sock=ours)
        async with asyncio.timeout(60):
            await script(reader, writer)
            writer.close()
            await server

    asyncio.run(main())


def test_a_connection_serves_one_request_after_another_and_past_a_refusal():
    async def script(reader, writer):
        writer.write(POST % b"no" + b"\r\nfirst" + POST % b"echo" + b"\r\nagain")
        answers = await reader.readuntil(b"again")
        assert answers.startswith(b"HTTP/1.1 401") and answers.count(b"HTTP/1.1 200") == 1

    talk(script)


def test_a_client_that_waits_is_told_to_continue():
    async def script(reader, writer):
        writer.write(POST % b"echo" + b"Expect: 100-continue\r\n\r\n")
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 100")
        writer.write(b"Hello")
        assert (await reader.readuntil(b"Hello")).startswith(b"HTTP/1.1 200")

    talk(script)


def test_a_refusal_does_not_wait_for_the_body_and_ends_the_connection():
    async def script(reader, writer):
        writer.write(POST % b"no" + b"\r\nHe")
        assert (await reader.read()).startswith(b"HTTP/1.1 401")

    talk(script)

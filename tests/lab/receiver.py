"""A scriptable IDMX receiver, for answers that the bridge would never give.

It shares no code with the product. An answer is `async def answer(exchange)`; see answers.py.
"""

import asyncio
import contextlib
import json
import ssl
import threading
import time

import h2.config
import h2.connection
import h2.events
import h2.exceptions
import h2.settings

from tests.lab import answers as stock

_WINDOW = 1 << 22


class Exchange:
    """One request, and the means to answer it."""

    def __init__(self, connection, stream_id, headers):
        self.connection = connection
        self.stream_id = stream_id
        self.headers = headers
        self.at = time.time()
        self.client = connection.transport.get_extra_info("peername")[0]
        self.body = bytearray()
        self.complete = asyncio.Event()

    @property
    def key(self):
        return self.headers["idempotency-key"]

    def _parts(self):
        boundary = self.headers["content-type"].partition("boundary=")[2].encode()
        _, *parts, _ = (b"\r\n" + self.body).split(b"\r\n--" + boundary)
        return [part.partition(b"\r\n\r\n")[2] for part in parts]

    @property
    def envelope(self):
        return json.loads(self._parts()[0])

    @property
    def message(self):
        return self._parts()[1]

    def start(self, status, headers=None):
        fields = [(":status", str(status)), *(headers or {}).items()]
        self.connection.h2.send_headers(self.stream_id, fields)
        self.connection.flush()

    async def write(self, data, end=False):
        link = self.connection
        while data:
            room = min(link.h2.local_flow_control_window(self.stream_id), 16384)
            link.h2.send_data(self.stream_id, data[:room]) if room else await asyncio.sleep(0.01)
            data = data[room:]
            link.flush()
        if end:
            link.h2.end_stream(self.stream_id)
            link.flush()

    async def respond(self, status, document=b"", headers=None):
        self.start(status, headers)
        body = document if isinstance(document, bytes) else json.dumps(document).encode()
        await self.write(body, end=True)


class Connection(asyncio.Protocol):
    def __init__(self, receiver):
        self._receiver = receiver
        self._exchanges = {}
        self._tasks = set()
        config = h2.config.H2Configuration(client_side=False, header_encoding="latin-1")
        self.h2 = h2.connection.H2Connection(config)

    def connection_made(self, transport):
        self.transport = transport
        self._receiver.connections.add(self)
        self.h2.initiate_connection()
        self.h2.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW})
        self.h2.increment_flow_control_window(_WINDOW)
        self.flush()

    def connection_lost(self, error):
        self._receiver.connections.discard(self)
        for task in self._tasks:
            task.cancel()

    def flush(self):
        if not self.transport.is_closing():
            self.transport.write(self.h2.data_to_send())

    def data_received(self, data):
        try:
            events = self.h2.receive_data(data)
        except h2.exceptions.ProtocolError:
            self.transport.abort()
            return
        for event in events:
            if isinstance(event, h2.events.RequestReceived):
                exchange = Exchange(self, event.stream_id, dict(event.headers))
                self._exchanges[event.stream_id] = exchange
                task = asyncio.create_task(self._answer(exchange))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
            elif isinstance(event, h2.events.DataReceived):
                self._exchanges[event.stream_id].body += event.data
                self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif isinstance(event, h2.events.StreamEnded):
                self._exchanges.pop(event.stream_id).complete.set()
        self.flush()

    async def _answer(self, exchange):
        with contextlib.suppress(h2.exceptions.ProtocolError):  # the client went away
            await self._receiver.answer_for(exchange)(exchange)


class Receiver:
    """Gives `answers` to POSTs in turn, and the last one from then on."""

    def __init__(
        self,
        domain,
        name,
        address,
        certificate,
        answers,
        port=443,
        capabilities=None,
        tls=None,
        up=True,
    ):
        self.domain, self.name, self.address, self.port = domain, name, address, port
        self.answers = list(answers) or [stock.accept]
        self.capabilities = capabilities or stock.capabilities()
        self.posts = []
        self.gets = []
        self.connections = set()
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._context.load_cert_chain(*certificate)
        self._context.set_alpn_protocols(["h2"])
        if tls:
            tls(self._context)
        self._server = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        if up:
            self.up()

    def answer_for(self, exchange):
        if exchange.headers[":method"] == "GET":
            self.gets.append(exchange)
            return self.capabilities
        self.posts.append(exchange)
        return self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]

    def posts_of(self, tag):
        return [post for post in self.posts if post.complete.is_set() and tag.encode() in post.body]

    def up(self):
        serve = self._loop.create_server(
            lambda: Connection(self), self.address, self.port, ssl=self._context
        )
        self._server = asyncio.run_coroutine_threadsafe(serve, self._loop).result()

    def stop_listening(self):
        """Call it from an answer. Open connections stay."""
        self._server.close()

    def forget_connections(self):
        """As a NAT does: those that are open now carry nothing more, and are never closed."""

        async def forget():
            for connection in self.connections:
                connection.transport.pause_reading()

        asyncio.run_coroutine_threadsafe(forget(), self._loop).result()

    def down(self):
        async def stop():
            if self._server:
                self._server.close()
            for connection in list(self.connections):
                connection.transport.abort()
            await asyncio.sleep(0.01)

        asyncio.run_coroutine_threadsafe(stop(), self._loop).result()

    def close(self):
        self.down()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

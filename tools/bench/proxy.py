"""A TCP proxy that adds a round-trip time. It knows nothing of what it carries."""

import asyncio
import collections
import signal
import sys

import uvloop

from tools.bench.service import Service

PORTS = (25, 443)
WINDOW = 4 << 20  # unacknowledged bytes in one direction; Linux's default limit
MAX_CONNECTIONS = 500


class Proxy(Service):
    """Listens at `address`, and relays to the same port of `target`."""

    def __init__(self, lab, target, round_trip):
        self.address = lab.new_address()
        super().__init__(lab, __name__, f"proxy-{self.address}", self.address, target, round_trip)

    def cut(self):
        """Drops every connection, with whatever is on its way."""
        self.command_by(signal.SIGUSR1, "cut")

    def mute(self):
        """The connections that are open stay so, but nothing more from `target` gets through."""
        self.command_by(signal.SIGUSR2, "muted")


class End(asyncio.Protocol):
    """One socket of a relayed connection. What it reads reaches `other` half a round trip later."""

    def __init__(self, one_way):
        self.loop = asyncio.get_running_loop()
        self.one_way = one_way
        self.other = self.transport = None
        self.sends_from = 0
        self.muted = False
        self._line = collections.deque()  # of (due, data); empty data closes
        self._unacknowledged = 0
        self._blocked = False  # the other socket's buffer is full

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self._line.append((max(self.loop.time(), self.sends_from) + self.one_way, data))
        self._count(len(data))
        if len(self._line) == 1:
            self.loop.call_at(self._line[0][0], self.pass_on)

    def connection_lost(self, error):
        self.data_received(b"")

    def pause_writing(self):
        self.other.block(True)

    def resume_writing(self):
        self.other.block(False)

    def block(self, blocked):
        self._blocked = blocked
        self._count(0)

    def pass_on(self):
        if not (out := self.other.transport):
            return  # called again once it is connected
        passed = 0
        while self._line and self._line[0][0] <= self.loop.time() + 0.0005:  # timers count in ms
            _, data = self._line.popleft()
            passed += len(data)
            if self.muted:
                continue
            if not data:
                out.close()
            elif not out.is_closing():
                out.write(data)
        self.loop.call_later(self.one_way, self._count, -passed)
        if self._line:
            self.loop.call_at(self._line[0][0], self.pass_on)

    def _count(self, more):
        self._unacknowledged += more
        if not self.transport.is_closing():
            full = self._blocked or self._unacknowledged >= WINDOW
            self.transport.pause_reading() if full else self.transport.resume_reading()


class ClientEnd(End):
    def __init__(self, one_way, target, clients):
        super().__init__(one_way)
        self._target = target
        self._clients = clients
        self.other = End(one_way)
        self.other.other = self

    def connection_made(self, transport):
        super().connection_made(transport)
        self.sends_from = self.loop.time() + 2 * self.one_way  # SYN, and SYN-ACK
        if len(self._clients) >= MAX_CONNECTIONS:
            transport.abort()
            return
        self._clients.add(self)
        source = transport.get_extra_info("peername")[0]
        self._connecting = asyncio.create_task(self._connect(source))

    def connection_lost(self, error):
        self._clients.discard(self)
        super().connection_lost(error)

    async def _connect(self, source):
        await asyncio.sleep(3 * self.one_way)  # a server accepts on the handshake's third packet
        try:
            await self.loop.create_connection(
                lambda: self.other, *self._target, local_addr=(source, 0)
            )
        except OSError:
            self.transport.abort()
        else:
            self.pass_on()

    def cut(self):
        for end in (self, self.other):
            if end.transport:
                end.transport.abort()


async def serve(address, target, round_trip):
    loop, clients = asyncio.get_running_loop(), set()

    def cut():
        for client in list(clients):
            client.cut()
        print("cut", flush=True)

    def mute():
        for client in clients:
            client.other.muted = True
        print("muted", flush=True)

    for port in PORTS:
        await loop.create_server(
            lambda port=port: ClientEnd(round_trip / 2, (target, port), clients), address, port
        )
    loop.add_signal_handler(signal.SIGUSR1, cut)
    loop.add_signal_handler(signal.SIGUSR2, mute)
    print("listening", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1], sys.argv[2], float(sys.argv[3])))

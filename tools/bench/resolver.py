"""A resolver that takes real time. It stands in front of the lab's name server."""

import asyncio
import random
import signal
import socket

import uvloop

from tests.lab import nameserver
from tools.bench.service import Service

ADDRESS = "127.0.0.54"
QUICK, SLOW, MUTE = "quick.test", "slow.test", "mute.test"
# For each query under these zones; None is never. Other names are answered at once.
DELAYS = {QUICK: 0.06, SLOW: 0.8, MUTE: None}
SHARES = {QUICK: 93, SLOW: 5, MUTE: 2}
_CONGESTED = (0.06, 0.06, 0.8, 0.8, 3, None)


class Resolver(Service):
    """Make it before any host, since each takes a copy of resolv.conf."""

    def __init__(self, lab):
        super().__init__(lab, __name__, "resolver")
        (lab.directory / "etc" / "resolv.conf").write_text(f"nameserver {ADDRESS}\n")

    def congest(self):
        """Until `relieve`, any name is slow, and some queries are dropped."""
        self.command_by(signal.SIGUSR1, "congested")

    def relieve(self):
        self.command_by(signal.SIGUSR2, "relieved")


def zone_of(query):
    """The last two labels of the name in a query."""
    labels, at = [], 12
    while length := query[at]:
        labels.append(query[at + 1 : at + 1 + length])
        at += 1 + length
    return b".".join(labels[-2:]).decode().lower()


class Forwarder(asyncio.DatagramProtocol):
    def __init__(self):
        self._congested = False
        self._chance = random.Random(0)
        self._tasks = set()

    def connection_made(self, transport):
        self._transport = transport

    def congest(self, congested):
        self._congested = congested
        print("congested" if congested else "relieved", flush=True)

    def datagram_received(self, query, client):
        usual = DELAYS.get(zone_of(query), 0)
        if (delay := self._chance.choice(_CONGESTED) if self._congested else usual) is not None:
            task = asyncio.create_task(self._answer(query, client, delay))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _answer(self, query, client, delay):
        await asyncio.sleep(delay)
        with socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as upstream:
            upstream.connect((nameserver.ADDRESS, 53))
            upstream.send(query)
            try:
                async with asyncio.timeout(2):
                    answer = await asyncio.get_running_loop().sock_recv(upstream, 4096)
            except OSError:
                return  # the name server is down, so the client hears nothing
        self._transport.sendto(answer, client)


async def serve():
    loop = asyncio.get_running_loop()
    _, forwarder = await loop.create_datagram_endpoint(Forwarder, (ADDRESS, 53))
    loop.add_signal_handler(signal.SIGUSR1, forwarder.congest, True)
    loop.add_signal_handler(signal.SIGUSR2, forwarder.congest, False)
    print("listening", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve())

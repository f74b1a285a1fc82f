"""One name server: a question to it, and whether it is there at all."""

import asyncio
import contextlib
import ipaddress
import socket
import time

import dns.exception
import dns.flags
import dns.message
import dns.rcode

from idmx_milter.net.resolv_conf import ResolvConf
from idmx_milter.net.svcb_record import read_message

_PORT = 53
_RESEND_AFTER = 2
_RECHECK_EVERY = 5


class NoAnswer(Exception):
    """This server will not answer this question. Another may."""


class Nameserver:
    def __init__(self, address: str, conf: ResolvConf) -> None:
        self._address = address
        self._conf = conf
        ip = ipaddress.ip_address(address)
        self.is_local = ip.is_loopback or ip.is_unspecified
        self.is_down = False
        self.heard_at = 0.0
        self._rechecked_at = 0.0
        self._recheck: asyncio.Task[None] | None = None

    async def ask(self, query: dns.message.QueryMessage) -> dns.message.QueryMessage:
        """Returns an answer or NXDOMAIN. To a silent server it keeps asking until cancelled."""
        try:
            response = await self._exchange(query)
            if response.rcode() == dns.rcode.FORMERR and response.edns < 0:  # RFC 6891 §7
                [question] = query.question
                plain = dns.message.make_query(question.name, question.rdtype, flags=query.flags)
                response = await self._exchange(plain)
        except (OSError, EOFError) as error:
            raise NoAnswer(
                f"{self._address}: {getattr(error, 'strerror', None) or error}"
            ) from None
        except dns.exception.DNSException as error:
            raise NoAnswer(f"{self._address}: unreadable answer: {error}") from None
        if response.rcode() not in (dns.rcode.NOERROR, dns.rcode.NXDOMAIN):
            raise NoAnswer(dns.rcode.to_text(response.rcode()))
        return response

    async def probe(self, timeout: float) -> None:
        """Asks what every resolver has at hand, to tell a slow name from a dead server."""
        with contextlib.suppress(NoAnswer, TimeoutError):
            async with asyncio.timeout(timeout):
                await self.ask(dns.message.make_query(".", "NS", use_edns=0))

    def recheck(self) -> None:
        """Finds out, without anyone waiting for it, whether a server that was down is back."""
        if self.is_down and time.monotonic() - self._rechecked_at > _RECHECK_EVERY:
            self._rechecked_at = time.monotonic()
            self._recheck = asyncio.create_task(self.probe(_RESEND_AFTER))

    async def _exchange(self, query: dns.message.QueryMessage) -> dns.message.QueryMessage:
        wire = query.to_wire()
        if not self._conf.tcp_only and (response := await self._by_udp(query, wire)):
            return response
        reader, writer = await asyncio.open_connection(self._address, _PORT)
        with contextlib.closing(writer):
            writer.write(len(wire).to_bytes(2) + wire)
            reply = await reader.readexactly(int.from_bytes(await reader.readexactly(2)))
        self._heard()
        if not (response := _response_to(query, reply)):
            raise NoAnswer(f"{self._address}: the answer is to another question")
        return response

    async def _by_udp(
        self, query: dns.message.QueryMessage, wire: bytes
    ) -> dns.message.QueryMessage | None:
        """None if the answer is too long. The socket is connected, so a closed port shows."""
        loop = asyncio.get_running_loop()
        family, kind, _, _, address = socket.getaddrinfo(
            self._address, _PORT, type=socket.SOCK_DGRAM, flags=socket.AI_NUMERICHOST
        )[0]
        with socket.socket(family, kind | socket.SOCK_NONBLOCK) as link:
            link.connect(address)
            while True:
                link.send(wire)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(self._conf.timeout, _RESEND_AFTER)):
                        while True:
                            reply = await loop.sock_recv(link, 65535)
                            if reply[:2] != wire[:2]:
                                continue  # a forger must not be able to make the lookup fail
                            self._heard()
                            if int.from_bytes(reply[2:4]) & dns.flags.TC:
                                return None
                            if response := _response_to(query, reply):
                                return response

    def _heard(self) -> None:
        self.is_down, self.heard_at = False, time.monotonic()


def _response_to(query: dns.message.Message, reply: bytes) -> dns.message.QueryMessage | None:
    response = read_message(reply)
    if isinstance(response, dns.message.QueryMessage) and query.is_response(response):
        return response
    return None

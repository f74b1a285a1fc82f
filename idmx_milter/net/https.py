"""The HTTP client: TLS 1.3 and HTTP/2 only, to an address that the caller has checked."""

import asyncio
import contextlib
import functools
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from pyreqwest.client import Client, ClientBuilder
from pyreqwest.exceptions import BuilderError, DetailedPyreqwestError, PyreqwestError
from pyreqwest.response import Response as RawResponse

from idmx_milter import __version__
from idmx_milter.net.connections import ConnectionPair, Pings
from idmx_milter.protocol.response import Response
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.authorities import Authorities
from idmx_milter.runtime.errors import OperatorError

CONNECT_TIMEOUT = 10
MAX_RESPONSE = 1024 * 1024
_MAX_PEERS = 500  # each client holds its own copy of the system's roots
_KEPT_FOR = 90  # seconds after which the client closes an idle connection
# pyreqwest has no types for these, so test_error_texts.py holds it to each of them.
_NEVER_CONNECTED = "client error (Connect)"
_UNTRUSTED = "invalid peer certificate"


@dataclass(frozen=True, slots=True)
class Peer:
    host: str  # the name that the certificate must bear
    port: int
    address: str
    sources: tuple[str, ...] | None = None  # to connect from, if not the usual ones
    authorities: Authorities | None = None  # to trust, if not the usual ones

    @property
    def authority(self) -> str:
        return self.host if self.port == 443 else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.host}[{self.address}]:{self.port}"


class NoResponse(Exception):
    """No status arrived. The peer may have acted on the request all the same."""

    def __init__(
        self,
        peer: Peer,
        cause: str,
        *,
        timed_out: bool,
        not_sent: bool,
        worth_repeating: bool = False,
        untrusted: bool = False,
    ) -> None:
        super().__init__(f"{'connect to' if not_sent else 'no answer from'} {peer}: {cause}")
        self.timed_out = timed_out
        self.not_sent = not_sent  # proven: there never was a connection
        self.worth_repeating = worth_repeating  # at once: another connection may work
        self.untrusted = untrusted  # its certificate was not accepted


class Https:
    def __init__(self, ca_file: Path | None = None, sources: tuple[str, ...] = ()) -> None:
        """`sources` are the local addresses to connect from, at most one per IP version."""
        self.sources = sources
        self.trust(ca_file)

    def trust(self, ca_file: Path | None) -> None:
        """Its roots count besides the system's, for the requests from now on."""
        self._roots = _read_roots(ca_file) if ca_file else []
        self._peers: OrderedDict[tuple[Peer, tuple[str, ...]], ConnectionPair] = OrderedDict()

    async def request(
        self,
        peer: Peer,
        method: str,
        path: str,
        timeout: float,
        fields: Mapping[str, str] | None = None,
        body: bytes | AsyncIterator[bytes] | None = None,
        repeat: bool = False,
    ) -> Response:
        """A GET is repeated here. A POST is the caller's to `repeat`, as it may be in doubt."""
        connections = self._connections(peer)
        size = len(body or b"") if isinstance(body, bytes | None) else None
        connection = connections.choose(None if repeat else size)
        connection.requests += 1
        connection.size += size or 0
        response = None
        try:
            builder = connection.client.request(method, f"https://{peer.authority}{path}")
            builder = builder.headers(dict(fields or {})).streamed_read_buffer_limit(0)
            if isinstance(body, bytes):
                builder = builder.body_bytes(body)
            elif body is not None:
                builder = builder.body_stream(body)
            async with asyncio.timeout(timeout), builder.build_streamed() as raw:
                connection.answered_at = time.monotonic()
                response = Response(raw.status, _read_fields(raw), b"")
                return Response(response.status, response.fields, await _read_body(raw))
        except (PyreqwestError, TimeoutError) as error:
            if response:
                return response  # the status stands, whatever became of the body
            failure = _no_response(peer, error, timeout, connection.is_standing)
        finally:
            connection.requests -= 1
            connection.size -= size or 0
        if failure.timed_out:
            connections.distrust(connection)
        if failure.worth_repeating and method == "GET" and not repeat:
            return await self.request(peer, method, path, timeout, fields, repeat=True)
        raise failure

    async def close(self) -> None:
        while self._peers:
            await self._peers.popitem()[1].close()

    def _connections(self, peer: Peer) -> ConnectionPair:
        key = (peer, self.sources)
        if key not in self._peers:
            self._peers[key] = ConnectionPair(functools.partial(self._build, peer))
            if len(self._peers) > _MAX_PEERS:
                self._peers.popitem(last=False)  # closes once its requests have ended
        self._peers.move_to_end(key)
        return self._peers[key]

    def _build(self, peer: Peer, pings: Pings) -> Client:
        sources = self.sources if peer.sources is None else peer.sources
        source = next((s for s in sources if (":" in s) == (":" in peer.address)), None)
        builder = (
            ClientBuilder()
            .resolve(peer.host, peer.address, peer.port)
            .local_address(source)
            .https_only(True)
            .min_tls_version("TLSv1.3")
            .http2(True)
            .http2_prior_knowledge()
            .http2_keep_alive_interval(timedelta(seconds=pings.after))
            .http2_keep_alive_timeout(timedelta(seconds=pings.timeout))
            .connect_timeout(timedelta(seconds=CONNECT_TIMEOUT))
            .pool_idle_timeout(timedelta(seconds=_KEPT_FOR))
            .no_proxy()
            .follow_redirects(False)
            .gzip(False)
            .brotli(False)
            .zstd(False)
            .deflate(False)
            .user_agent(f"postfix-idmx/{__version__}")
        )
        if peer.authorities:
            try:
                with peer.authorities.as_the_systems():
                    return builder.build()
            except BuilderError:
                cause = "no certificate authority can be read"
                raise NoResponse(
                    peer, cause, timed_out=False, not_sent=True, untrusted=True
                ) from None
        for root in self._roots:
            builder = builder.add_root_certificate_der(root)
        return builder.build()


def _read_roots(ca_file: Path) -> list[bytes]:
    try:
        roots = x509.load_pem_x509_certificates(ca_file.read_bytes())
    except OSError as error:
        raise OperatorError(f"outbound.ca_file: {ca_file}: {error.strerror}") from None
    except ValueError:
        raise OperatorError(f"outbound.ca_file: {ca_file} holds no PEM certificate") from None
    return [root.public_bytes(Encoding.DER) for root in roots]


def _read_fields(raw: RawResponse) -> dict[str, str]:
    """Leaves out those that are not ASCII, which none that we read may be."""
    fields, headers = {}, raw.headers
    for name in headers:
        with contextlib.suppress(ValueError):
            fields[name] = headers[name]
    return fields


async def _read_body(raw: RawResponse) -> bytes:
    body = await raw.body_reader.read(MAX_RESPONSE + 1)  # until it has that much, or the end
    return bytes(body) if body is not None and len(body) <= MAX_RESPONSE else b""


def _no_response(peer: Peer, error: Exception, timeout: float, is_standing: bool) -> NoResponse:
    """Only the causes tell: pyreqwest raises ConnectTimeoutError for an open connection too."""
    if not isinstance(error, PyreqwestError):
        return NoResponse(peer, f"timed out after {timeout:.0f} s", timed_out=True, not_sent=False)
    causes = [error.message]
    if isinstance(error, DetailedPyreqwestError):
        causes += [cause["message"] for cause in error.details["causes"] or ()]
    story, not_sent = "\n".join(causes), _NEVER_CONNECTED in causes
    timed_out = isinstance(error, TimeoutError) or "timed out" in story
    return NoResponse(
        peer,
        "timed out" if timed_out else sanitize(causes[-1]),
        timed_out=timed_out,
        not_sent=not_sent,
        worth_repeating=not not_sent and (is_standing or not timed_out),
        untrusted=_UNTRUSTED in story,
    )

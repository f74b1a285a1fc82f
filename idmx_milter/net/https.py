"""The HTTP client: TLS 1.3 and HTTP/2 only, to an address that the caller has checked."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from pyreqwest.client import Client, ClientBuilder
from pyreqwest.exceptions import DetailedPyreqwestError, PyreqwestError
from pyreqwest.response import Response as RawResponse

from idmx_milter import __version__
from idmx_milter.protocol.response import Response
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.errors import OperatorError

CONNECT_TIMEOUT = 10
MAX_RESPONSE = 1024 * 1024
_MAX_CLIENTS = 200


@dataclass(frozen=True, slots=True)
class Peer:
    host: str  # the name that the certificate must bear
    port: int
    address: str

    @property
    def authority(self) -> str:
        return self.host if self.port == 443 else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.host}[{self.address}]:{self.port}"


class NoResponse(Exception):
    """No status arrived. The peer may have acted on the request all the same."""

    def __init__(self, peer: Peer, cause: str, *, timed_out: bool, not_sent: bool) -> None:
        super().__init__(f"{'connect to' if not_sent else 'no answer from'} {peer}: {cause}")
        self.timed_out = timed_out
        self.not_sent = not_sent  # proven: there never was a connection


class Https:
    def __init__(self, ca_file: Path | None = None, sources: tuple[str, ...] = ()) -> None:
        """`sources` are the local addresses to connect from, at most one per IP version."""
        self.sources = sources
        self.trust(ca_file)

    def trust(self, ca_file: Path | None) -> None:
        """Its roots count besides the system's, for the requests from now on."""
        self._roots = _read_roots(ca_file) if ca_file else []
        self._clients: OrderedDict[tuple[Peer, tuple[str, ...]], Client] = OrderedDict()

    async def request(
        self,
        peer: Peer,
        method: str,
        path: str,
        timeout: float,
        fields: Mapping[str, str] | None = None,
        body: bytes | AsyncIterator[bytes] | None = None,
    ) -> Response:
        response = None
        try:
            builder = self._client(peer).request(method, f"https://{peer.authority}{path}")
            builder = builder.headers(dict(fields or {})).streamed_read_buffer_limit(0)
            if isinstance(body, bytes):
                builder = builder.body_bytes(body)
            elif body is not None:
                builder = builder.body_stream(body)
            async with asyncio.timeout(timeout), builder.build_streamed() as raw:
                response = Response(raw.status, dict(raw.headers.items()), b"")
                return Response(response.status, response.fields, await _read_body(raw))
        except (PyreqwestError, TimeoutError) as error:
            if response:
                return response  # the status stands, whatever became of the body
            raise _no_response(peer, error, timeout) from None

    async def close(self) -> None:
        while self._clients:
            await self._clients.popitem()[1].close()

    def _client(self, peer: Peer) -> Client:
        key = (peer, self.sources)
        if key not in self._clients:
            self._clients[key] = self._build(peer)
            if len(self._clients) > _MAX_CLIENTS:
                self._clients.popitem(last=False)  # closes once its requests have ended
        self._clients.move_to_end(key)
        return self._clients[key]

    def _build(self, peer: Peer) -> Client:
        source = next((s for s in self.sources if (":" in s) == (":" in peer.address)), None)
        builder = (
            ClientBuilder()
            .resolve(peer.host, peer.address, peer.port)
            .local_address(source)
            .https_only(True)
            .min_tls_version("TLSv1.3")
            .http2(True)
            .http2_prior_knowledge()
            .http2_keep_alive_interval(timedelta(seconds=20))
            .http2_keep_alive_timeout(timedelta(seconds=20))
            .connect_timeout(timedelta(seconds=CONNECT_TIMEOUT))
            .no_proxy()
            .follow_redirects(False)
            .gzip(False)
            .brotli(False)
            .zstd(False)
            .deflate(False)
            .user_agent(f"postfix-idmx/{__version__}")
        )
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


async def _read_body(raw: RawResponse) -> bytes:
    body = await raw.body_reader.read(MAX_RESPONSE + 1)  # until it has that much, or the end
    return bytes(body) if body is not None and len(body) <= MAX_RESPONSE else b""


def _no_response(peer: Peer, error: Exception, timeout: float) -> NoResponse:
    """Only the causes tell: pyreqwest raises ConnectTimeoutError for an open connection too."""
    if not isinstance(error, PyreqwestError):
        return NoResponse(peer, f"timed out after {timeout:.0f} s", timed_out=True, not_sent=False)
    causes = [error.message]
    if isinstance(error, DetailedPyreqwestError):
        causes += [cause["message"] for cause in error.details["causes"] or ()]
    timed_out = isinstance(error, TimeoutError) or any("timed out" in cause for cause in causes)
    return NoResponse(
        peer,
        "timed out" if timed_out else sanitize(causes[-1]),
        timed_out=timed_out,
        not_sent="client error (Connect)" in causes,
    )

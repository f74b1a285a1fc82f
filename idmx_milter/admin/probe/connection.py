"""TCP, TLS and HTTP/2 at one address."""

import asyncio
import errno
import os
import ssl

from idmx_milter.admin.probe.report import Rule
from idmx_milter.admin.probe.session import TIMEOUT, ProbeSession
from idmx_milter.net.https import CONNECT_TIMEOUT, NoResponse, Peer
from idmx_milter.protocol.capabilities import CAPABILITIES_PATH
from idmx_milter.protocol.response import Response

CONNECTS = Rule("connects", "discovery §2.3", "the port takes connections")
TLS_13 = Rule("tls-1.3", "discovery §4", "TLS 1.3 is spoken")
# The draft makes 1.3 mandatory without saying that a shared port must refuse 1.2.
NO_TLS_12 = Rule("no-tls-1.2", "discovery §4", "TLS 1.2 is refused", "SHOULD")
ALPN = Rule("alpn", "discovery §4", "ALPN selects h2")
CERTIFICATE = Rule("certificate", "discovery §2.3", "the certificate is valid for the target")
HTTP_2 = Rule("http-2", "discovery §4", "an HTTP/2 request is answered")


class _NoConnection(Exception):
    def __init__(self, error: OSError) -> None:
        super().__init__(os.strerror(error.errno) if error.errno else "timed out")
        self.our_fault = error.errno in (errno.ENETUNREACH, errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


async def check_connection(session: ProbeSession) -> Response | None:
    """The answer to a request for the capabilities, if a sender would get that far."""
    report, peer = session.report, session.peer
    try:
        protocol, fault = await _handshake(peer, ssl.TLSVersion.TLSv1_3)
        _, refusal = await _handshake(peer, ssl.TLSVersion.TLSv1_2)
    except _NoConnection as error:
        if error.our_fault:
            report.skip(CONNECTS, f"this host has no route there: {error}")
        else:
            report.check(CONNECTS, str(error))
        return None
    report.check(CONNECTS, None)
    if not report.check(TLS_13, fault):
        return None
    report.check(NO_TLS_12, None if refusal else "the handshake succeeded")
    if not report.check(ALPN, None if protocol == "h2" else f"got {protocol or 'no protocol'}"):
        return None
    # The certificate is judged by the client that sends mail, not by a second opinion.
    try:
        response = await session.https.request(peer, "GET", CAPABILITIES_PATH, TIMEOUT)
    except NoResponse as error:
        if error.not_sent and error.timed_out:
            report.check(CONNECTS, str(error))
        elif report.check(CERTIFICATE, str(error) if error.not_sent else None):
            report.check(HTTP_2, str(error))
        return None
    report.check(CERTIFICATE, None)
    report.check(HTTP_2, None)
    return response


async def _handshake(peer: Peer, version: ssl.TLSVersion) -> tuple[str | None, str | None]:
    """The protocol that ALPN selects, or why the handshake failed. No data is sent."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.minimum_version = context.maximum_version = version
    context.set_alpn_protocols(["h2", "http/1.1"])
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT):
            _, writer = await asyncio.open_connection(peer.address, peer.port)
    except OSError as error:
        raise _NoConnection(error) from None
    try:
        await writer.start_tls(
            context, server_hostname=peer.host, ssl_handshake_timeout=CONNECT_TIMEOUT
        )
        return writer.get_extra_info("ssl_object").selected_alpn_protocol(), None
    except OSError as error:
        return None, f"the handshake failed: {str(error) or 'connection closed'}"
    finally:
        writer.transport.abort()

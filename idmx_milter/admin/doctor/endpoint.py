"""Our own endpoint, tried at its published name and port with the client that sends mail."""

import asyncio
import contextlib
import ipaddress
import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from idmx_milter.admin.doctor.finding import Finding, Level, condensed, error, note, ok, warning
from idmx_milter.config.model import Config, Inbound
from idmx_milter.discovery.endpoint import Endpoint
from idmx_milter.inbound.refusal import TRIAL_KEY, Code
from idmx_milter.net.addresses import address_records, is_internal, source_towards
from idmx_milter.net.https import Https, NoResponse, Peer
from idmx_milter.net.resolver import DnsError
from idmx_milter.protocol.capabilities import CAPABILITIES_PATH, Capabilities
from idmx_milter.protocol.response import Response
from idmx_milter.protocol.signature import MESSAGES_PATH, Content, Signer
from idmx_milter.runtime.listen import Listen

_MOST = 8  # endpoints
_CONNECT_TIMEOUT, _TIMEOUT = 4, 15
_LARGEST, _PIECE = 64 * 1024 * 1024, 256 * 1024
# No DNS shows this key (RFC 6761 §6.4), so the bridge refuses the request before it takes the body.
_EXPECTED = (str(Code.KEY_UNUSABLE), str(Code.TOO_MANY_FAILURES))
_PROXY = "have the server on that port pass requests on to the bridge; see docs/receiving.md"


def endpoint_findings(config: Config, endpoints: Sequence[Endpoint]) -> list[Finding]:
    async def every() -> list[list[Finding]]:
        https = Https(config.outbound.ca_file)
        return await asyncio.gather(*(_endpoint(config, https, e) for e in endpoints[:_MOST]))

    findings = [finding for found in asyncio.run(every()) for finding in found]
    sound = [finding.message for finding in findings if finding.level is Level.OK]
    faults = (finding for finding in findings if finding.level is not Level.OK)
    findings = condensed(faults, "mend these first")
    if sound:
        findings.append(ok(f"from this host, a sender reaches the bridge at {', '.join(sound)}"))
    untried = f", nor were {len(endpoints) - _MOST} more names tried" if endpoints[_MOST:] else ""
    unseen = note(
        f"a firewall in front of this host cannot be seen from here{untried};"
        " run 'postfix-idmx probe DOMAIN' on another host"
    )
    return [replace(finding, topic="endpoint") for finding in (*findings, unseen)]


async def _endpoint(config: Config, https: Https, endpoint: Endpoint) -> list[Finding]:
    try:
        addresses = (await address_records(endpoint.target))[0] or list(endpoint.hints)
    except DnsError as failure:
        return [error(f"DNS gave no answer: {failure}", "check the resolver and the name servers")]
    if not addresses:
        mend = "publish its A or AAAA record, or put this host's name in inbound.hostnames"
        return [error(f"{endpoint.target} has no address", mend)]
    peers = [Peer(endpoint.target, endpoint.port, address) for address in addresses]
    # Without a route, as where IPv6 is off, nothing can be learnt.
    if not (peers := [peer for peer in peers if source_towards(peer.address)]):
        mend = "check that its address and inbound.hostnames are this host's"
        return [warning(f"this host has no route to {endpoint.target}[{addresses[0]}]", mend)]
    faults = await asyncio.gather(*map(_connection_fault, peers))
    tried = zip(peers, faults, strict=True)
    findings = await asyncio.gather(
        *(_closed(config, https, p, fault) if fault else _requests(https, p) for p, fault in tried)
    )
    if all(faults):
        return findings
    # Senders go on from an address that takes no connection to one that does.
    return [
        replace(finding, level=Level.WARNING) if fault and finding.level is Level.ERROR else finding
        for finding, fault in zip(findings, faults, strict=True)
    ]


async def _closed(config: Config, https: Https, peer: Peer, failure: str) -> Finding:
    assert config.inbound
    fault, source = f"connect to {peer}: {failure}", source_towards(peer.address) or peer.address
    if source == peer.address:
        mend = f"start the bridge or its proxy; inbound.listen is {config.inbound.listen}"
        return error(fault, mend)
    if not is_internal(ipaddress.ip_address(source)):
        return error(fault, "check that this address and inbound.hostnames are this host's")
    # Many routers do not lead a connection to their public address back inside.
    inside = replace(peer, address=_bound_address(config.inbound) or source)
    if await _connection_fault(inside):
        return warning(f"{fault}, which NAT may explain", "try it from another host")
    found = await _requests(https, inside)
    return ok(f"{inside}, though not through NAT") if found.level is Level.OK else found


def _bound_address(inbound: Inbound) -> str | None:
    if inbound.tls and isinstance(listen := inbound.listen, Listen):
        return None if ipaddress.ip_address(listen.host).is_unspecified else listen.host
    return None


async def _connection_fault(peer: Peer) -> str | None:
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            _, writer = await asyncio.open_connection(peer.address, peer.port)
    except OSError as failure:
        return "timed out" if isinstance(failure, TimeoutError) else "refused or unreachable"
    writer.close()
    return None


async def _requests(https: Https, peer: Peer) -> Finding:
    try:
        response = await https.request(peer, "GET", CAPABILITIES_PATH, _TIMEOUT)
        if not (capabilities := _capabilities(response)):
            return error(f"{peer} does not lead to the bridge: {_told(response)}", _PROXY)
        if _code(response := await _post(https, peer, 1)) not in _EXPECTED:
            return error(f"{peer} would refuse every message: {_told(response)}", _mend(response))
    except NoResponse as failure:
        return error(
            f"senders fail: {failure}",
            f"that port must speak TLS 1.3 and HTTP/2, with a certificate for {peer.host} from a"
            " public authority, followed by its intermediate certificates. If this host has"
            " another name, change inbound.hostnames",
        )
    size = min(capabilities.max_message_size, _LARGEST)
    # A refusal in mid-upload may reach us as a reset or a proxy's 502, which real mail is spared.
    with contextlib.suppress(NoResponse):
        response = await _post(https, peer, size)
        if 400 <= response.status < 500 and _code(response) not in _EXPECTED:
            return error(
                f"{peer} refuses a body of {size} bytes, which the bridge takes: {_told(response)}",
                "lift the proxy's limit; for nginx, set client_max_body_size 0",
            )
    return ok(str(peer))


async def _post(https: Https, peer: Peer, size: int) -> Response:
    async def body() -> AsyncIterator[bytes]:
        for sent in range(0, size, _PIECE):
            yield bytes(min(_PIECE, size - sent))

    content = Content("multipart/mixed; boundary=doctor", size, bytes(32), secrets.token_hex(16))
    signer = Signer(TRIAL_KEY, Ed25519PrivateKey.generate())
    fields = signer.sign(peer.authority, content, int(time.time()))
    whole = bytes(size) if size <= _PIECE else body()
    return await https.request(peer, "POST", MESSAGES_PATH, _TIMEOUT, fields, whole)


def _capabilities(response: Response) -> Capabilities | None:
    with contextlib.suppress(ValueError):
        return Capabilities.parse(response.body) if response.status == 200 else None
    return None


def _code(response: Response) -> object:
    return json.loads(response.body).get("code") if response.problem().known else None


def _told(response: Response) -> str:
    detail = response.problem().detail
    return f"HTTP {response.status}" + (f" ({detail})" if detail else "")


def _mend(response: Response) -> str:
    if _code(response) == str(Code.UNKNOWN_AUTHORITY):
        return "a proxy must pass Host on unchanged; after editing inbound.hostnames, run setup"
    return "see the bridge's line in the mail log" if _code(response) else _PROXY

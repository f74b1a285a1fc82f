"""The order of the checks."""

from dataclasses import dataclass

from idmx_milter.admin.probe import capabilities, connection, deliveries, records, refusals
from idmx_milter.admin.probe.report import ProbeReport, Rule
from idmx_milter.admin.probe.session import ProbeSession
from idmx_milter.config.model import Network
from idmx_milter.net.addresses import may_connect
from idmx_milter.net.https import Https, Peer
from idmx_milter.protocol.capabilities import Capabilities
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.mailbox import Mailbox
from idmx_milter.protocol.signature import Signer

USABLE = Rule("usable", "discovery §2.1", "at least one server is of use to a sender here")


@dataclass(frozen=True)
class Sending:
    signer: Signer
    recipient: Mailbox
    large: bool


@dataclass
class Probe:
    """Checks every address of every endpoint, and sends signed requests to the first that works."""

    domain: Domain
    https: Https
    allow_networks: tuple[Network, ...]
    sending: Sending | None
    report: ProbeReport
    _reached: bool = False

    async def run(self) -> None:
        endpoints = await records.check_records(self.report, self.domain)
        for endpoint in endpoints:
            for peer in await records.check_addresses(self.report, endpoint):
                await self._check_server(peer)
        if endpoints and not self._reached:
            self.report.subject = self.domain
            self.report.check(USABLE, "see above")

    async def _check_server(self, peer: Peer) -> None:
        self.report.subject = str(peer)
        if not may_connect(peer.address, self.allow_networks):
            reason = "the address is not public, nor in outbound.allow_networks"
            self.report.skip(connection.CONNECTS, reason)
            return
        session = ProbeSession(self.https, peer, self.report)
        response = await connection.check_connection(session)
        if not response or not (limits := capabilities.check_capabilities(self.report, response)):
            return
        await capabilities.check_unknown_version(session, limits)
        if self.sending and not self._reached:
            await self._send(session, self.sending, limits)
        self._reached = True
        await refusals.check_strangers(session, self.domain)
        session.judge_media_types()

    async def _send(self, session: ProbeSession, sending: Sending, limits: Capabilities) -> None:
        # A server that refuses a correct request proves nothing by refusing faulty ones.
        if not await deliveries.check_delivery(session, sending.signer, sending.recipient):
            return
        await deliveries.check_tolerance(session, self.domain, sending.signer)
        if sending.large:
            await deliveries.check_sizes(session, self.domain, sending.signer, limits)
        await refusals.check_bad_requests(session, self.domain, sending.signer, limits)
        # Last, because a server may throttle an address whose signatures fail.
        await refusals.check_bad_signatures(session, self.domain, sending.signer)

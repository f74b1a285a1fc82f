"""One attempt to deliver a message to one domain over IDMX."""

import asyncio
import hashlib
import logging
import random
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, replace

from idmx_milter.config.model import Outbound
from idmx_milter.discovery.capabilities import CapabilityStore, Unusable, clock_fault
from idmx_milter.discovery.decision import Decision
from idmx_milter.net.https import NoResponse, Peer
from idmx_milter.outbound import counts
from idmx_milter.outbound.delivery.ledger import Ledger
from idmx_milter.outbound.delivery.pacing import Load, Pacing, Stalled
from idmx_milter.outbound.delivery.state import Delivery, Request
from idmx_milter.outbound.message.mail import Mail
from idmx_milter.outbound.signers import Signers
from idmx_milter.protocol import outcome, signature
from idmx_milter.protocol.body import Framing, new_boundary
from idmx_milter.protocol.capabilities import VERSION, Capabilities
from idmx_milter.protocol.envelope import Envelope
from idmx_milter.protocol.mailbox import Mailbox
from idmx_milter.protocol.outcome import Kind, Outcome
from idmx_milter.protocol.response import Response

log = logging.getLogger(__name__)

MAX_PEERS = 6
SLOWEST_UPLOAD = 64 * 1024  # bytes a second; it extends the deadline of a large message


@dataclass
class Attempt:
    """Every recipient in `names` ends with an outcome recorded in `delivery`."""

    delivery: Delivery
    mail: Mail
    names: list[str]  # those still without an outcome
    decision: Decision
    signer: signature.Signer
    settings: Outbound
    ledger: Ledger
    capabilities: CapabilityStore
    pacing: Pacing
    signers: Signers

    async def run(self, peers: Sequence[Peer]) -> None:
        try:
            async with self.pacing.slot(self.delivery.domain) as load:
                failure = await self._try_peers(peers, load)
        except Stalled as stalled:
            failure = outcome.unreachable(str(stalled), "4.4.5")
        self._record(dict.fromkeys(self.names, failure))

    async def _try_peers(self, peers: Sequence[Peer], load: Load) -> Outcome:
        """Returns the failure that holds for whoever is left."""
        failures = []
        unsure_at = next(filter(None, (r.unsure_at for r in self.delivery.requests.values())), None)
        first_retry = self.settings.schedule.first_retry
        for peer in self.pacing.order(peers, unsure_at)[:MAX_PEERS]:
            if reason := self.pacing.known_down(peer):
                failures.append(outcome.unreachable(reason))
                continue
            posting = False
            try:
                limits = await self.capabilities.get(self.decision, peer)
                if VERSION not in limits.versions:
                    return outcome.not_idmx(f"{peer.host} does not serve IDMX {VERSION}")
                posting = True
                for request in self._requests(limits, peer):
                    await self._post(request, peer, load)
                break
            except Unusable as error:
                self.pacing.failed(peer, first_retry)
                failure = outcome.unreachable(str(error), "4.3.0")
                failures.append(replace(failure, retry_after=error.retry_after))
            except NoResponse as error:
                self.pacing.failed(peer, first_retry, str(error) if error.timed_out else None)
                if posting and not error.connecting:
                    # Another endpoint may not know the key, so ask this one first next time.
                    return outcome.unreachable(str(error), "4.4.2")
                failures.append(outcome.unreachable(str(error)))
        no_address = outcome.unreachable(f"{self.decision.reason} has no address", "4.4.4")
        return failures[0] if failures else no_address

    def _requests(self, limits: Capabilities, peer: Peer) -> Iterator[Request]:
        """Those to repeat, then new ones for the rest."""
        delivery = self.delivery
        keys = dict.fromkeys(
            filter(None, (delivery.recipients[name].request for name in self.names))
        )
        yield from [delivery.requests[key] for key in keys]
        sender = self.mail.sender.mailbox if self.mail.sender else None
        while self.names:
            part = self.names[: limits.max_recipients]
            envelope = Envelope(sender, tuple(map(Mailbox.parse, part)))
            head = self.mail.content.head if delivery.head is None else delivery.head
            size = self._size(Framing(new_boundary(), envelope.encode()), head)
            if size > limits.max_message_size:
                too_large = outcome.too_large(peer.host, size, limits.max_message_size)
                self._record(dict.fromkeys(part, too_large))
            else:
                yield delivery.open_request(envelope, head, time.time())

    async def _post(self, request: Request, peer: Peer, load: Load) -> None:
        delivery, head = self.delivery, self.delivery.head or b""
        size = self._size(request.framing, head)
        pieces = self._pieces(request.framing, head)
        body: bytes | AsyncIterator[bytes]
        if self.mail.content.body.in_memory:
            body = b"".join(pieces)
            sha256 = hashlib.sha256(body).digest()
        else:
            sha256 = await asyncio.to_thread(_sha256, pieces)
            body = _upload(self._pieces(request.framing, head), load)
        # On disk before the POST, so that a crash repeats it instead of doubling it.
        unsure_at = request.unsure_at or peer.authority
        delivery.requests[request.key] = replace(request, unsure_at=unsure_at)
        delivery.peer = (peer.host, peer.port, peer.address)
        await self.ledger.save(delivery)
        content = signature.Content(request.framing.content_type, size, sha256, request.key)
        fields = self.signer.sign(peer.authority, content, int(time.time()))
        timeout = self.settings.request_timeout + size / SLOWEST_UPLOAD
        try:
            with counts.POST_SECONDS.time():
                response = await self.capabilities.https.request(
                    peer, "POST", signature.MESSAGES_PATH, timeout, fields, body
                )
        except NoResponse as error:
            if error.connecting:
                delivery.requests[request.key] = request
            raise
        if response.status >= 400 and response.problem().known:
            delivery.requests[request.key] = request  # delivery §5.1: it delivered to nobody
        self._record(self._outcomes(request, response, peer))

    def _outcomes(self, request: Request, response: Response, peer: Peer) -> dict[str, Outcome]:
        waiting = [
            n for n in request.recipients if self.delivery.recipients[n].request == request.key
        ]
        answer = outcome.read_answer(
            response, list(map(Mailbox.parse, waiting)), peer.host, time.time()
        )
        if response.status >= 500:
            self.pacing.failed(peer, self.settings.schedule.first_retry)
        else:
            self.pacing.answered(peer)
        if response.status in (400, 401, 404, 413):  # what we know of the peer may be out of date
            self.capabilities.forget(self.delivery.domain, peer)
        if response.status == 401:
            self.signers.doubt(self.signer)
            if fault := clock_fault(response, peer):
                log.warning("%s", fault)
                return dict.fromkeys(waiting, outcome.unreachable(fault, "4.3.0"))
        return {
            str(to): replace(it, text=f"{it.text}, id {request.key}")
            if it.kind is Kind.ACCEPTED
            else it
            for to, it in answer.items()
        }

    def _record(self, outcomes: dict[str, Outcome]) -> None:
        if outcomes:
            self.delivery.record(outcomes, self.settings.schedule, time.time(), random.random())
            self.names = [name for name in self.names if name not in outcomes]
        for each in outcomes.values():
            counts.ATTEMPTS.labels(each.kind).inc()

    def _size(self, framing: Framing, head: bytes) -> int:
        return len(framing.head) + len(head) + self.mail.content.body.size + len(framing.tail)

    def _pieces(self, framing: Framing, head: bytes) -> Iterator[bytes]:
        yield framing.head + head
        yield from self.mail.content.body.chunks()
        yield framing.tail


def _sha256(pieces: Iterator[bytes]) -> bytes:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


async def _upload(pieces: Iterator[bytes], load: Load) -> AsyncIterator[bytes]:
    for piece in pieces:
        yield piece
        load.progress()

"""One attempt to deliver a message to one domain over IDMX."""

import logging
import random
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from idmx_milter.config.live import LiveConfig
from idmx_milter.config.model import Outbound
from idmx_milter.discovery.capabilities import CapabilityStore, ClocksApart, Unusable, clock_fault
from idmx_milter.discovery.decision import Choice, Decision
from idmx_milter.net.addresses import may_connect
from idmx_milter.net.https import Https, NoResponse, Peer
from idmx_milter.outbound import counts
from idmx_milter.outbound.delivery import events
from idmx_milter.outbound.delivery.ledger import Entry, Ledger
from idmx_milter.outbound.delivery.pacing import NoSlot, Pacing
from idmx_milter.outbound.delivery.state import Request
from idmx_milter.outbound.delivery.upload import RequestBody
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
MAX_REPEATS = 2  # at once, of a request that met a dead or closing connection
SLOWEST_UPLOAD = 64 * 1024  # bytes a second; it extends the deadline of a large message

_OUTCOMES = {kind: counts.ATTEMPTS.labels(kind) for kind in Kind}


@dataclass(slots=True)
class Attempt:
    entry: Entry
    mail: Mail
    names: list[str]  # those still without an outcome
    decision: Decision
    signer: signature.Signer
    settings: Outbound
    began: float = field(default_factory=time.time)

    def timing(self) -> events.Timing:
        return events.Timing(self.settings.schedule, self.began, time.time(), random.random())

    def end(self, outcomes: Mapping[str, Outcome]) -> None:
        if outcomes:
            self.entry.apply(events.Attempted(outcomes, self.timing()))
            self.names = [name for name in self.names if name not in outcomes]
        for each in outcomes.values():
            _OUTCOMES[each.kind].inc()

    def names_for(self, peer: Peer) -> list[str]:
        """Another endpoint may not know the key of a request in doubt, and would deliver again."""
        in_doubt_at = self.entry.delivery.in_doubt_at
        return [name for name in self.names if in_doubt_at(name) in (None, peer.authority)]


class Poster:
    def __init__(
        self,
        config: LiveConfig,
        ledger: Ledger,
        https: Https,
        capabilities: CapabilityStore,
        pacing: Pacing,
        signers: Signers,
    ) -> None:
        self._config = config
        self._ledger = ledger
        self._https = https
        self._capabilities = capabilities
        self._pacing = pacing
        self._signers = signers

    async def attempt(
        self,
        entry: Entry,
        mail: Mail,
        names: list[str],
        decision: Decision,
        signer: signature.Signer,
    ) -> None:
        """Applies to `entry` what became of each of `names`."""
        attempt = Attempt(entry, mail, names, decision, signer, self._config.current.outbound)
        try:
            async with self._pacing.domain_slot(decision.domain, entry.row) as slots:
                failure = await self._try_peers(attempt, slots.progress)
        except NoSlot as reason:
            entry.apply(events.NotAttempted(attempt.names, "4.4.5", str(reason), attempt.timing()))
        else:
            attempt.end(dict.fromkeys(attempt.names, failure) if failure else {})

    async def _try_peers(self, attempt: Attempt, progress: Callable[[], None]) -> Outcome | None:
        """Returns the failure that holds for whoever is left."""
        failures, first_retry = [], attempt.settings.schedule.first_retry
        peers = (peer for peer in self._pacing.order(_peers(attempt)) if attempt.names_for(peer))
        for _, peer in zip(range(MAX_PEERS), peers, strict=False):
            known = self._pacing.unconnectable(peer)
            if known and not any(map(attempt.entry.delivery.in_doubt_at, attempt.names)):
                failures.append(outcome.unreachable(known))
                continue
            try:
                await self._try_peer(attempt, peer, progress)
            except Unusable as error:
                self._pacing.failed(peer, first_retry)
                failure = outcome.unreachable(str(error), "4.3.0")
                clocks = isinstance(error, ClocksApart)
                failures.append(
                    replace(failure, retry_after=error.retry_after, clocks_apart=clocks)
                )
            except NoResponse as error:
                self._pacing.failed(peer, first_retry)
                if error.not_sent and error.timed_out:
                    self._pacing.connect_timed_out(peer, first_retry, str(error))
                failures.append(outcome.unreachable(str(error)))
        if not attempt.names:
            return None
        return failures[0] if failures else outcome.unreachable(_why_no_peer(attempt), "4.4.4")

    async def _try_peer(self, attempt: Attempt, peer: Peer, progress: Callable[[], None]) -> None:
        """Raises NoResponse only if nothing is newly in doubt."""
        async with self._pacing.address_slot(peer, attempt.entry.row) as slots:

            def progress_of_both() -> None:
                slots.progress()
                progress()

            limits = await self._capabilities.get(attempt.decision, peer)
            if VERSION not in limits.versions:
                unserved = outcome.not_idmx(f"{peer.host} does not serve IDMX {VERSION}")
                attempt.end(dict.fromkeys(attempt.names_for(peer), unserved))
            try:
                for request in _requests(attempt, limits, peer):
                    await self._post_and_repeat(attempt, request, peer, progress_of_both)
            except NoResponse as error:
                if error.not_sent:
                    raise
                self._pacing.failed(peer, attempt.settings.schedule.first_retry)
                attempt.end(dict.fromkeys(attempt.names, outcome.unreachable(str(error), "4.4.2")))

    async def _post_and_repeat(
        self, attempt: Attempt, request: Request, peer: Peer, progress: Callable[[], None]
    ) -> None:
        """The same key and bytes go to the same peer, which delivers them only once."""
        doubt = None
        for repeats in range(MAX_REPEATS + 1):
            try:
                await self._post(attempt, request, peer, progress, repeat=bool(repeats))
                break
            except NoResponse as error:
                if not error.worth_repeating or repeats == MAX_REPEATS:
                    raise doubt if doubt and error.not_sent else error from None
                doubt = error

    async def _post(
        self,
        attempt: Attempt,
        request: Request,
        peer: Peer,
        progress: Callable[[], None],
        repeat: bool,
    ) -> None:
        entry, key = attempt.entry, request.key
        body = RequestBody(request.framing, entry.delivery.head_of(key), attempt.mail.content.body)
        sha256, content = await body.digest_and_content(progress)
        # On disk before the POST, so that a crash repeats it instead of doubling it.
        entry.apply(events.Sending(key, peer.authority, (peer.host, peer.port, peer.address)))
        try:
            await self._ledger.save(entry)
        except Exception:
            entry.apply(events.NotTaken(key))
            raise
        signed = signature.Content(request.framing.content_type, size := body.size, sha256, key)
        fields = attempt.signer.sign(peer.authority, signed, int(time.time()))
        timeout = attempt.settings.request_timeout + size / SLOWEST_UPLOAD
        started = time.monotonic()
        try:
            response = await self._https.request(
                peer, "POST", signature.MESSAGES_PATH, timeout, fields, content, repeat
            )
        except NoResponse as error:
            if error.not_sent:
                entry.apply(events.NotTaken(key))
            raise
        finally:
            counts.POST_SECONDS.observe(time.monotonic() - started)
        if response.status >= 400 and response.problem().known:
            entry.apply(events.NotTaken(key))  # delivery §5.1: it delivered to nobody
        attempt.end(self._outcomes(attempt, request, response, peer))

    def _outcomes(
        self, attempt: Attempt, request: Request, response: Response, peer: Peer
    ) -> dict[str, Outcome]:
        recipients = attempt.entry.delivery.recipients
        waiting = [name for name in request.recipients if recipients[name].request == request.key]
        if response.status >= 500:
            self._pacing.failed(peer, attempt.settings.schedule.first_retry)
        else:
            self._pacing.answered(peer)
        if response.status == 200:
            self._pacing.delivered(attempt.decision.domain)
        if response.status in (400, 401, 404, 413):  # what we know of the peer may be out of date
            self._capabilities.forget(attempt.decision.domain, peer)
        if response.status == 401:
            self._signers.doubt(attempt.signer)
            if fault := clock_fault(response, peer):
                log.warning("%s", fault)
                failure = replace(outcome.unreachable(fault, "4.3.0"), clocks_apart=True)
                return dict.fromkeys(waiting, failure)
        mailboxes = list(map(Mailbox.parse, waiting))
        return {
            str(to): replace(each, text=f"{each.text}, id {request.key}")
            if each.kind is Kind.ACCEPTED
            else each
            for to, each in outcome.read_answer(response, mailboxes, peer.host, time.time()).items()
        }


def _peers(attempt: Attempt) -> list[Peer]:
    """The endpoint last posted to still serves a delivery that IDMX is committed to."""
    decision, last = attempt.decision, attempt.entry.delivery.peer
    peers = list(decision.peers)
    if last is None or decision.choice is Choice.UNUSABLE:
        return peers
    peer = Peer(*last)
    in_doubt = peer.authority in map(attempt.entry.delivery.in_doubt_at, attempt.names)
    advertised = any(each.authority == peer.authority for each in peers)
    wanted = not peers or (in_doubt and not advertised)
    return (
        [*peers, peer]
        if wanted and may_connect(last[2], attempt.settings.allow_networks)
        else peers
    )


def _why_no_peer(attempt: Attempt) -> str:
    decision = attempt.decision
    if decision.choice is Choice.UNUSABLE:
        return f"{decision.domain} cannot be reached: {decision.reason}"
    return (
        f"{attempt.entry.delivery.in_doubt_at(attempt.names[0]) or decision.reason} has no address"
    )


def _requests(attempt: Attempt, limits: Capabilities, peer: Peer) -> Iterator[Request]:
    """Those to repeat, then new ones for the rest. Each is settled before the next is asked for."""
    entry, mail = attempt.entry, attempt.mail
    while names := attempt.names_for(peer):
        delivery = entry.delivery
        if key := next(filter(None, (delivery.recipients[name].request for name in names)), None):
            yield delivery.requests[key]
            continue
        part = tuple(names[: limits.max_recipients])
        sender = mail.sender.mailbox if mail.sender else None
        framing = Framing(
            new_boundary(), Envelope(sender, tuple(map(Mailbox.parse, part))).encode()
        )
        head = mail.content.head
        if (size := RequestBody(framing, head, mail.content.body).size) > limits.max_message_size:
            too_large = outcome.too_large(peer.host, size, limits.max_message_size)
            attempt.end(dict.fromkeys(part, too_large))
        else:
            request = Request(secrets.token_hex(16), framing, part)
            entry.apply(events.RequestOpened(request, head, attempt.began))
            yield request

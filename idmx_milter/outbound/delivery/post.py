"""One attempt to deliver a message to one domain over IDMX."""

import random
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from idmx_milter.config.live import LiveConfig
from idmx_milter.config.model import Outbound
from idmx_milter.discovery.capabilities import CapabilityStore, ClocksApart, Unusable
from idmx_milter.discovery.decision import Choice, Decision
from idmx_milter.net.addresses import may_connect
from idmx_milter.net.https import Https, NoResponse, Peer
from idmx_milter.outbound import counts
from idmx_milter.outbound.delivery import events
from idmx_milter.outbound.delivery.ledger import Entry, Ledger
from idmx_milter.outbound.delivery.pacing import NoSlot, Pacing
from idmx_milter.outbound.delivery.request import new_request
from idmx_milter.outbound.delivery.state import Request
from idmx_milter.outbound.delivery.upload import RequestBody
from idmx_milter.outbound.delivery.waker import Waker
from idmx_milter.outbound.message.mail import Mail
from idmx_milter.outbound.signers import Signers
from idmx_milter.protocol import outcome, signature
from idmx_milter.protocol.capabilities import VERSION, Capabilities
from idmx_milter.protocol.mailbox import Mailbox
from idmx_milter.protocol.outcome import Kind, Outcome
from idmx_milter.protocol.response import Response
from idmx_milter.protocol.text import sanitize

MAX_PEERS = 6
MAX_REPEATS = 2  # at once, of a request whose connection broke or was dead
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

    def endpoint(self) -> str:
        """The same for all mail that has the same places to go to."""
        in_doubt_at = set(map(self.entry.delivery.in_doubt_at, self.names))
        peers = {peer.authority for peer in self.decision.peers} or {self.decision.domain}
        return ", ".join(sorted(peers if None in in_doubt_at else filter(None, in_doubt_at)))

    def end(self, outcomes: Mapping[str, Outcome], outage: bool = False) -> None:
        if outcomes:
            endpoint = self.endpoint() if outage else ""
            self.entry.apply(events.Attempted(outcomes, self.timing(), endpoint))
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
        waker: Waker,
    ) -> None:
        self._config = config
        self._ledger = ledger
        self._https = https
        self._capabilities = capabilities
        self._pacing = pacing
        self._signers = signers
        self._waker = waker

    async def attempt(
        self,
        entry: Entry,
        mail: Mail,
        names: list[str],
        decision: Decision,
        signer: signature.Signer,
    ) -> None:
        """Applies to `entry` what became of each of `names`."""
        # In order, so that the same recipients make the same requests.
        names, settings = sorted(names), self._config.current.outbound
        attempt = Attempt(entry, mail, names, decision, signer, settings)
        endpoints = {entry.delivery.outage, attempt.endpoint()}  # it may have moved
        try:
            async with self._pacing.domain_slot(decision.domain, entry.row) as slots:
                failure = await self._try_peers(attempt, slots.progress)
        except NoSlot as reason:
            if not all(map(self._pacing.has_failed, decision.peers)):
                waiting = events.NotAttempted(attempt.names, "4.4.5", str(reason), attempt.timing())
                entry.apply(waiting)
                return
            failure = outcome.unreachable(str(reason), "4.4.2")  # as those that had a slot
        attempt.end(dict.fromkeys(attempt.names, failure) if failure else {}, outage=True)
        for endpoint in () if entry.delivery.outage else endpoints:
            self._waker.answered(endpoint)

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
                if error.not_sent:  # the next attempt shows discovery that it has failed
                    self._capabilities.forget(attempt.decision.domain, peer)
                failures.append(_without_response(attempt, peer, error))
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
                failure = outcome.unreachable(str(error), "4.4.2")
                attempt.end(dict.fromkeys(attempt.names, failure), outage=True)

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
        entry.apply(events.Posting(key, peer.authority, (peer.host, peer.port, peer.address)))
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
        if outcome.took_nothing(response):
            entry.apply(events.NotTaken(key))
        await self._settle(attempt, request, response, peer)

    async def _settle(
        self, attempt: Attempt, request: Request, response: Response, peer: Peer
    ) -> None:
        decision, recipients = attempt.decision, attempt.entry.delivery.recipients
        waiting = [name for name in request.recipients if recipients[name].request == request.key]
        mailboxes = list(map(Mailbox.parse, waiting))
        outcomes = {
            str(to): replace(each, text=f"{sanitize(each.text, 430)}, id {request.key}")
            for to, each in outcome.read_answer(response, mailboxes, peer.host, time.time()).items()
        }
        if unreached := any(each.kind is Kind.UNREACHABLE for each in outcomes.values()):
            self._pacing.failed(peer, attempt.settings.schedule.first_retry)
        else:
            self._pacing.answered(peer)
        if response.status == 200 and not unreached:
            self._pacing.delivered(decision.domain)
        elif response.status < 500 and response.status != 429:  # we may know the peer no longer
            self._capabilities.forget(decision.domain, peer)
        if response.status == 401:
            self._signers.doubt(attempt.signer)
        if response.status == 403 and await self._capabilities.drop_stale_pin(decision):
            left = outcome.not_idmx(f"{decision.domain} has no IDMX record, and left {peer.host}")
            outcomes = dict.fromkeys(outcomes, left)
        # A proxy's other refusals may be meant for this message alone, such as for its size.
        attempt.end(outcomes, outage=unreached and response.status >= 500)


def _without_response(attempt: Attempt, peer: Peer, error: NoResponse) -> Outcome:
    committed = any(map(attempt.entry.delivery.is_committed, attempt.names))
    if error.untrusted and peer.authorities and not committed:
        return outcome.not_idmx(f"its endpoint does not meet Postfix's TLS policy: {error}")
    return outcome.unreachable(str(error))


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
        request, head = new_request(delivery, mail, names[: limits.max_recipients])
        size = RequestBody(request.framing, head, mail.content.body).size
        if size > limits.max_message_size:
            too_large = outcome.too_large(peer.host, size, limits.max_message_size)
            attempt.end(dict.fromkeys(request.recipients, too_large))
        else:
            entry.apply(events.RequestOpened(request, head, attempt.began))
            yield request

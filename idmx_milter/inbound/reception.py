"""One delivery, from its signature to the results (delivery §2 to §5)."""

import asyncio
import functools
import hashlib
import re
import time
from email.utils import formatdate

from idmx_milter.inbound import report
from idmx_milter.inbound.admission import Admission
from idmx_milter.inbound.context import BridgeContext, LiveContext
from idmx_milter.inbound.head_start import HeadStart
from idmx_milter.inbound.inject.injection import (
    ROUTED,
    Arrival,
    Unavailable,
    is_relay_denied,
    is_routed,
    is_unknown_user,
    verdict,
)
from idmx_milter.inbound.inject.turns import AT_ONCE, Turn
from idmx_milter.inbound.quota import Quota
from idmx_milter.inbound.refusal import Code, Refusal
from idmx_milter.inbound.request import HttpRequest
from idmx_milter.inbound.senders import Senders, is_listed
from idmx_milter.inbound.served import Served
from idmx_milter.inbound.store.base import Record, StoreError, Taken
from idmx_milter.inbound.store.idempotency import Idempotency
from idmx_milter.inbound.upload import Upload
from idmx_milter.inbound.verifier import Verifier
from idmx_milter.postfix.settings.instance import PostfixError
from idmx_milter.postfix.smtp.client import Reply
from idmx_milter.protocol.body import BodyError, boundary_of
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.envelope import Envelope
from idmx_milter.protocol.mailbox import Mailbox
from idmx_milter.protocol.results import Status, encode_results, result_entry
from idmx_milter.protocol.signature import Claim, SignatureError
from idmx_milter.protocol.text import sanitize
from idmx_milter.protocol.trace import Stamper, trace_headers
from idmx_milter.runtime.spool import Spool

_IDEMPOTENCY_KEY = re.compile(r"[A-Za-z0-9._~-]{1,128}")  # delivery §4
_LENGTH = re.compile(r"[0-9]{1,20}")


class Reception:
    def __init__(
        self,
        verifier: Verifier,
        idempotency: Idempotency,
        admission: Admission,
        served: Served,
        senders: Senders,
    ) -> None:
        self.injecting = 0
        self.closed = False  # to messages that Postfix has not yet been offered
        self._verifier = verifier
        self._idempotency = idempotency
        self._admission = admission
        self._served = served
        self._senders = senders
        self._turns = asyncio.Semaphore(AT_ONCE)
        self._requests = Quota("requests in flight", shares=4)
        self._spool = Quota("spool space", shares=2)
        report.IN_FLIGHT.set_function(lambda: self._requests.used)
        report.SPOOL.set_function(lambda: self._spool.used)

    async def receive(self, request: HttpRequest, context: LiveContext) -> bytes:
        """The body of the 200 response. Anything else is a Refusal."""
        try:
            return await self._receive(request, context)
        except Refusal as refusal:
            if request.signer and not refusal.code.type.temporary:
                self._senders.count(request.signer.domain, accepted=False)
            raise
        except Taken:
            raise Refusal(Code.IN_PROGRESS, "a request with this key is under way") from None
        except StoreError as error:
            detail = "the record of deliveries is out of reach"
            raise Refusal(Code.STORAGE_UNAVAILABLE, detail, cause=error) from None
        except (Unavailable, PostfixError) as error:
            detail = "the mail system is not taking messages now"
            raise Refusal(Code.POSTFIX_UNAVAILABLE, detail, cause=error) from None

    async def _receive(self, request: HttpRequest, live: LiveContext) -> bytes:
        key, length = _key_and_length(request, live.last)
        claim = await self._verifier.verify(request, live.last.inbound)
        request.signer = claim.key_id
        domain, limits = claim.key_id.domain, live.last.inbound.limits
        name = f"{domain}/{key}"
        with self._requests.hold(request, 1, limits.requests_in_flight):
            async with self._idempotency.claim(name) as earlier:
                if earlier:
                    return await _replay(request, live.last, claim, length, earlier)
                if is_listed(domain, live.last.inbound.block):
                    raise Refusal(Code.SENDER_BLOCKED, f"this server takes no mail from {domain}")
                await self._admission.admit(request, domain, limits)
                with self._spool.hold(request, length, limits.spool_size):
                    return await self._take(request, await live.current(), claim, length, name)

    async def _take(
        self, request: HttpRequest, context: BridgeContext, claim: Claim, length: int, name: str
    ) -> bytes:
        limits, content = context.inbound.limits, Spool(context.spool_directory)
        head_start = HeadStart(context.injector, request, length, content)
        turn = Turn(self._turns, request.is_awaited)
        try:
            upload = _upload(request, context, claim, content)
            async for piece in request.body(length, limits.body_timeout):
                upload.feed(piece)
                head_start.follow(lambda: self._arrival(request, context, claim, upload, turn)[1])
            _check_digest(claim, upload.digest.digest())
            upload.finish()
            envelope, arrival = self._arrival(request, context, claim, upload, turn)
            if arrival.recipients and await context.departures.get(envelope.domain):
                raise await self._departure(envelope.domain, context, arrival)
            self._admission.reserve_record(request, envelope, limits)
            await self._idempotency.confirm(name)
            return await self._deliver(request, context, envelope, arrival, head_start, name, claim)
        finally:
            turn.end()
            head_start.close()
            content.close()

    async def _deliver(
        self,
        request: HttpRequest,
        context: BridgeContext,
        envelope: Envelope,
        arrival: Arrival,
        head_start: HeadStart,
        name: str,
        claim: Claim,
    ) -> bytes:
        """Once Postfix has the content it runs to its end, so that a retry finds the record."""
        if self.closed:
            raise Refusal(Code.BUSY, "this server is shutting down")
        inbound, domain = context.inbound, envelope.domain
        self.injecting += 1
        try:
            replies = dict.fromkeys(envelope.recipients, ROUTED)
            verdicts = await head_start.inject(arrival) if arrival.recipients else []
            replies.update(zip(arrival.recipients, verdicts, strict=True))
            rejections = sum(map(_is_rejection, replies.values()))
            self._admission.count_rejections(request, rejections, inbound.limits)
            denied = verdicts and all(map(is_relay_denied, verdicts))
            if denied and (not inbound.domains or self._was_served(domain, context)):
                raise _not_served(domain, self._was_served(domain, context))
            response = encode_results(_result(to, said, request) for to, said in replies.items())
            await self._idempotency.remember(name, Record(claim.sha256, response))
        finally:
            self.injecting -= 1
        statuses = {verdict(reply)[0] for reply in replies.values()}
        if accepted := Status.ACCEPTED in statuses:
            self._served.note([domain])
        if accepted or Status.DEFERRED not in statuses:
            self._senders.count(arrival.signing_domain, accepted)
        report.delivery(request, envelope.sender, replies, context.injector.relay)
        return response

    def _arrival(
        self, request: HttpRequest, context: BridgeContext, claim: Claim, upload: Upload, turn: Turn
    ) -> tuple[Envelope, Arrival]:
        request.envelope = envelope = upload.envelope(context.capabilities.max_recipients)
        try:
            claim.check_sender(envelope.sender)
        except SignatureError as error:
            raise Refusal(Code.SENDER_MISMATCH, error) from None
        if context.inbound.domains and envelope.domain not in context.inbound.domains:
            raise _not_served(envelope.domain, self._was_served(envelope.domain, context))
        return envelope, Arrival(
            request.address,
            claim.key_id.domain,
            envelope.sender,
            tuple(to for to in envelope.recipients if not is_routed(to)),
            upload.content,
            upload.eight_bit,
            turn,
        )

    def _was_served(self, domain: Domain, context: BridgeContext) -> bool:
        return self._served.within(domain, context.inbound.pin_max_age)

    async def _departure(self, domain: Domain, context: BridgeContext, arrival: Arrival) -> Refusal:
        """For a domain whose records lead elsewhere. Postfix may still list it."""
        if self._was_served(domain, context) or context.inbound.domains:
            return _not_served(domain, was_served=True)
        replies = await context.injector.check(arrival)
        known = (r.code < 500 or is_unknown_user(r) for r in replies if not is_relay_denied(r))
        return _not_served(domain, any(known))


def _key_and_length(request: HttpRequest, context: BridgeContext) -> tuple[str, int]:
    head = request.head
    key, length = head.field("idempotency-key"), head.field("content-length")
    if not (head.field("signature") and head.field("signature-input")):
        raise Refusal(Code.INVALID_SIGNATURE, "the request is not signed")
    if not _LENGTH.fullmatch(length):
        raise Refusal(Code.INVALID_HEADER, "Content-Length is required")
    if int(length) > (largest := context.capabilities.max_message_size):
        raise Refusal(Code.MESSAGE_TOO_LARGE, f"the body has {length} bytes; {largest} are allowed")
    if not _IDEMPOTENCY_KEY.fullmatch(key):
        raise Refusal(Code.INVALID_HEADER, "Idempotency-Key needs 1 to 128 of A-Z a-z 0-9 . _ ~ -")
    return key, int(length)


async def _replay(
    request: HttpRequest, context: BridgeContext, claim: Claim, length: int, earlier: Record
) -> bytes:
    digest = hashlib.sha256()
    async for piece in request.body(length, context.inbound.limits.body_timeout):
        digest.update(piece)
    _check_digest(claim, digest.digest())
    if earlier.sha256 != claim.sha256:
        raise Refusal(Code.IDEMPOTENCY_CONFLICT, "this key was used with another Content-Digest")
    report.replay(request)
    return earlier.response


def _upload(request: HttpRequest, context: BridgeContext, claim: Claim, content: Spool) -> Upload:
    head = request.head
    try:
        boundary = boundary_of(head.field("content-type"))
    except BodyError as error:
        raise Refusal(Code.INVALID_HEADER, error) from None
    headers = trace_headers(
        claim.key_id,
        str(request.address),
        head.authority.partition(":")[0],
        head.field("idempotency-key"),
        _date(int(time.time())),
        context.injector.trace_style,
    )
    return Upload(boundary, Stamper(headers, context.authserv_ids), content)


@functools.lru_cache(1)
def _date(second: int) -> str:
    return formatdate(second, localtime=True)


def _not_served(domain: Domain, was_served: bool) -> Refusal:
    """Senders may have a pin for a domain that was ours. After a 503, SMTP finds its home."""
    if was_served:
        detail = f"this server takes no mail for {domain} now"
        return Refusal(Code.DOMAIN_DEFERRED, detail, retry_after=60)
    return Refusal(Code.DOMAIN_NOT_SERVED, f"this server takes no mail for {domain}")


def _check_digest(claim: Claim, sha256: bytes) -> None:
    try:
        claim.check_body(sha256)
    except SignatureError as error:
        raise Refusal(Code.DIGEST_MISMATCH, error) from None


def _is_rejection(reply: Reply) -> bool:
    return verdict(reply)[0] is Status.REJECTED or is_unknown_user(reply) or is_relay_denied(reply)


def _result(recipient: Mailbox, reply: Reply, request: HttpRequest) -> dict[str, object]:
    status, code = verdict(reply)
    # RFC 9457 §3.1.2: `status` is that of the response which carries the problem.
    problem = code.document(sanitize(str(reply), 400), 200, request.id) if code else None
    return result_entry(recipient, status, problem)

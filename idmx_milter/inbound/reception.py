"""One delivery, from its signature to the results (delivery §2 to §5)."""

import functools
import hashlib
import re
import time
from email.utils import formatdate

from idmx_milter.inbound import report
from idmx_milter.inbound.admission import Admission
from idmx_milter.inbound.context import BridgeContext
from idmx_milter.inbound.head_start import HeadStart
from idmx_milter.inbound.inject.injection import ROUTED, Arrival, Unavailable, is_routed, verdict
from idmx_milter.inbound.quota import Quota
from idmx_milter.inbound.refusal import Code, Refusal
from idmx_milter.inbound.request import HttpRequest
from idmx_milter.inbound.store.base import Record, StoreError, Taken
from idmx_milter.inbound.store.idempotency import Idempotency
from idmx_milter.inbound.upload import Upload
from idmx_milter.inbound.verifier import Verifier
from idmx_milter.postfix.smtp.client import Reply
from idmx_milter.protocol.body import BodyError, boundary_of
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
    def __init__(self, verifier: Verifier, idempotency: Idempotency, admission: Admission) -> None:
        self.injecting = 0
        self.closed = False  # to messages that Postfix has not yet been offered
        self._verifier = verifier
        self._idempotency = idempotency
        self._admission = admission
        self._requests = Quota("requests in flight", shares=4)
        self._spool = Quota("spool space", shares=2)
        report.IN_FLIGHT.set_function(lambda: self._requests.used)
        report.SPOOL.set_function(lambda: self._spool.used)

    async def receive(self, request: HttpRequest, context: BridgeContext) -> bytes:
        """The body of the 200 response. Anything else is a Refusal."""
        try:
            return await self._receive(request, context)
        except Taken:
            raise Refusal(Code.IN_PROGRESS, "a request with this key is under way") from None
        except StoreError as error:
            detail = "the record of deliveries is out of reach"
            raise Refusal(Code.STORAGE_UNAVAILABLE, detail, cause=error) from None
        except Unavailable as error:
            detail = "the mail system is not taking messages now"
            raise Refusal(Code.POSTFIX_UNAVAILABLE, detail, cause=error) from None

    async def _receive(self, request: HttpRequest, context: BridgeContext) -> bytes:
        key, length = _key_and_length(request, context)
        claim = await self._verifier.verify(request, context.inbound)
        request.signer = claim.key_id
        domain, limits = claim.key_id.domain, context.inbound.limits
        name = f"{domain}/{key}"
        with self._requests.hold(request, 1, limits.requests_in_flight):
            async with self._idempotency.claim(name) as earlier:
                if earlier:
                    return await _replay(request, context, claim, length, earlier)
                await self._admission.admit(request, domain, limits)
                with self._spool.hold(request, length, limits.spool_size):
                    return await self._take(request, context, claim, length, name)

    async def _take(
        self, request: HttpRequest, context: BridgeContext, claim: Claim, length: int, name: str
    ) -> bytes:
        limits, content = context.inbound.limits, Spool(context.spool_directory)
        head_start = HeadStart(context.injector, request, length, content)
        try:
            upload = _upload(request, context, claim, content)
            async for piece in request.body(length, limits.body_timeout):
                upload.feed(piece)
                head_start.follow(lambda: _arrival(request, context, claim, upload)[1])
            _check_digest(claim, upload.digest.digest())
            upload.finish()
            envelope, arrival = _arrival(request, context, claim, upload)
            self._admission.reserve_record(request, envelope, limits)
            await self._idempotency.confirm(name)
            return await self._deliver(request, context, envelope, arrival, head_start, name, claim)
        finally:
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
        """Runs to its end even if the sender has gone, whose retry then finds the record."""
        if self.closed:
            raise Refusal(Code.BUSY, "this server is shutting down")
        self.injecting += 1
        try:
            replies = dict.fromkeys(envelope.recipients, ROUTED)
            verdicts = await head_start.inject(arrival) if arrival.recipients else []
            replies.update(zip(arrival.recipients, verdicts, strict=True))
            rejections = sum(map(_is_rejection, replies.values()))
            self._admission.count_rejections(request, rejections, context.inbound.limits)
            if not context.inbound.domains and _is_not_ours(verdicts):
                raise _relay_refusal(envelope, verdicts)
            response = encode_results(_result(to, said, request) for to, said in replies.items())
            await self._idempotency.remember(name, Record(claim.sha256, response))
        finally:
            self.injecting -= 1
        report.delivery(request, envelope.sender, replies, context.injector.relay)
        return response


def _key_and_length(request: HttpRequest, context: BridgeContext) -> tuple[str, int]:
    key, length = request.head.field("idempotency-key"), request.head.field("content-length")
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


def _arrival(
    request: HttpRequest, context: BridgeContext, claim: Claim, upload: Upload
) -> tuple[Envelope, Arrival]:
    envelope = upload.envelope(context.capabilities.max_recipients)
    try:
        claim.check_sender(envelope.sender)
    except SignatureError as error:
        raise Refusal(Code.SENDER_MISMATCH, error) from None
    if context.inbound.domains and envelope.domain not in context.inbound.domains:
        raise _not_served(envelope)
    return envelope, Arrival(
        request.address,
        claim.key_id.domain,
        envelope.sender,
        tuple(to for to in envelope.recipients if not is_routed(to)),
        upload.content,
        upload.eight_bit,
    )


def _not_served(envelope: Envelope) -> Refusal:
    return Refusal(Code.DOMAIN_NOT_SERVED, f"this server takes no mail for {envelope.domain}")


def _relay_refusal(envelope: Envelope, verdicts: list[Reply]) -> Refusal:
    """What port 25 defers may be a slip in its list of domains, and must not bounce."""
    if all(reply.code >= 500 for reply in verdicts):
        return _not_served(envelope)
    detail = f"this server takes no mail for {envelope.domain} now"
    return Refusal(Code.DOMAIN_DEFERRED, detail, retry_after=60)


def _is_not_ours(verdicts: list[Reply]) -> bool:
    return bool(verdicts) and all(map(_is_relay_denied, verdicts))


def _is_relay_denied(reply: Reply) -> bool:
    """From reject_unauth_destination, or with 454 from defer_unauth_destination, the default."""
    return not reply.ok and reply.lines[0].endswith(">: Relay access denied")


def _check_digest(claim: Claim, sha256: bytes) -> None:
    try:
        claim.check_body(sha256)
    except SignatureError as error:
        raise Refusal(Code.DIGEST_MISMATCH, error) from None


def _is_rejection(reply: Reply) -> bool:
    """Also an unknown user whom Postfix is set to refuse with 450."""
    refused = verdict(reply)[0] is Status.REJECTED or reply.dsn == "4.1.1"
    return not reply.ok and (refused or _is_relay_denied(reply))


def _result(recipient: Mailbox, reply: Reply, request: HttpRequest) -> dict[str, object]:
    status, code = verdict(reply)
    # RFC 9457 §3.1.2: `status` is that of the response which carries the problem.
    problem = code.document(sanitize(str(reply), 400), 200, request.id) if code else None
    return result_entry(recipient, status, problem)

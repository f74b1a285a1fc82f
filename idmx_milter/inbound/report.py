"""The bridge's log lines and metrics. No label holds anything that a sender chose."""

import collections
import logging
import math
import time
from collections.abc import Mapping

from prometheus_client import Counter, Gauge, Histogram

from idmx_milter.inbound.inject.injection import verdict
from idmx_milter.inbound.refusal import TRIAL_KEY, Code, Refusal
from idmx_milter.inbound.request import HttpRequest
from idmx_milter.postfix.smtp.client import Reply
from idmx_milter.protocol.mailbox import Mailbox
from idmx_milter.protocol.results import Status
from idmx_milter.protocol.text import sanitize

log = logging.getLogger(__name__)

_REQUESTS = Counter("idmx_bridge_requests", "Requests, by outcome or problem code", ["result"])
_RECIPIENTS = Counter("idmx_bridge_recipients", "Recipients, by result", ["status"])
_DURATION = Histogram(
    "idmx_bridge_delivery_seconds",
    "Time from a request's headers to its results",
    buckets=(0.005, 0.025, 0.1, 0.5, 2, 10, 60),
)
IN_FLIGHT = Gauge("idmx_bridge_requests_in_flight", "Verified requests under way")
SPOOL = Gauge("idmx_bridge_spool_bytes", "Spool space held by requests under way")
CERTIFICATE_EXPIRY = Gauge(
    "idmx_bridge_certificate_expiry_timestamp_seconds", "When the certificate in use expires"
)
STORE_UP = Gauge("idmx_bridge_store_up", "Whether idempotency records can be read and written")
STORE_FILL = Gauge(
    "idmx_bridge_store_fill_ratio", "How full the store is; at 1 new mail is refused"
)
CERTIFICATE_EXPIRY.set(math.nan)  # without TLS there is none, and no alert should fire

UNKNOWN_USERS_LOGGED = 10  # of one request; smtpd logs each of them too

_OUR_FAULTS = (
    *(Code.STORAGE_UNAVAILABLE, Code.STORE_FULL, Code.POSTFIX_UNAVAILABLE),
    *(Code.BUSY, Code.PROXY_REQUIRED),
)
# Made now, so that a rate shows the first event too.
_BY_RESULT = {
    result: _REQUESTS.labels(result)
    for result in ("processed", "replayed", "capabilities", *map(str, Code))
}
_BY_STATUS = {status: _RECIPIENTS.labels(status.value) for status in Status}


def delivery(
    request: HttpRequest, sender: Mailbox | None, replies: Mapping[Mailbox, Reply], relay: str
) -> None:
    delay = time.monotonic() - request.began
    _BY_RESULT["processed"].inc()
    _DURATION.observe(delay)
    queue_id = next((r.queue_id for r in replies.values() if r.ok), None) or "NOQUEUE"
    shared = f"from=<{sender or ''}>, {_origin(request)}, relay={relay}, delay={delay:.2f}"
    unknown = 0
    for recipient, reply in replies.items():
        status, code = verdict(reply)
        _BY_STATUS[status].inc()
        if code is Code.RECIPIENT_NOT_FOUND and (unknown := unknown + 1) > UNKNOWN_USERS_LOGGED:
            continue
        line = "%s: to=<%s>, %s, dsn=%s, status=%s (%s)"
        log.info(line, queue_id, recipient, shared, reply.dsn, status, reply)
    if (unlogged := unknown - UNKNOWN_USERS_LOGGED) > 0:
        log.info("%s: %s: rejected %d more unknown recipients", queue_id, shared, unlogged)


def replay(request: HttpRequest) -> None:
    _BY_RESULT["replayed"].inc()
    log.info("NOQUEUE: replay: %s: repeated the earlier answer", _origin(request))


def capabilities() -> None:
    _BY_RESULT["capabilities"].inc()


def refusal(request: HttpRequest, refused: Refusal) -> None:
    if not (refused.code is Code.KEY_UNUSABLE and refused.detail.startswith(f"{TRIAL_KEY}: ")):
        _BY_RESULT[str(refused.code)].inc()
    level = logging.WARNING if refused.code in _OUR_FAULTS else logging.INFO
    why = refused.cause or refused.detail
    line = f"NOQUEUE: reject: {_origin(request)}: {refused.status} {refused.code} ({why})"
    if envelope := request.envelope:
        for recipient in envelope.recipients:
            log.log(level, "%s; from=<%s> to=<%s>", line, envelope.sender or "", recipient)
    else:
        log.log(level, "%s", line)


def totals() -> collections.Counter[str]:
    return collections.Counter(
        {
            f"{kind} {label}": int(sample.value)
            for kind, counter in (("requests", _REQUESTS), ("recipients", _RECIPIENTS))
            for metric in counter.collect()
            for sample in metric.samples
            for label in sample.labels.values()
            if sample.name.endswith("_total")
        }
    )


def _origin(request: HttpRequest) -> str:
    origin = f"client=[{request.address}]"
    if request.signer:
        key = sanitize(request.head.field("idempotency-key"))
        origin += f", signer={request.signer.domain}, key={key}"
    return f"{origin}, request_id={request.id}"

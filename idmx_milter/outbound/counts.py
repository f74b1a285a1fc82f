"""Counts of recipients by the path that their mail took, for `status` and for Prometheus."""

import bisect
import enum
import re
import threading
from collections import Counter
from collections.abc import Awaitable, Callable

import prometheus_client

from idmx_milter.outbound.tallies import Tally
from idmx_milter.outbound.unsigned import NO_KEY_FOR

KEPT_DAYS = 30
OBSERVING = "outbound.mode is observe"
NOT_ROUTED = "the domain had no IDMX route when the message was submitted"

# In milliseconds, and up to more than the five days for which a delivery is tried.
_LATENCY_BOUNDS = [step * 10**power for power in range(1, 9) for step in (1, 2, 5)]
_DETAILS_FOLLOW = re.compile("(fallback window|cannot carry the sender).*", re.DOTALL)
_NO_KEY = (
    "the sender's domain has no signing key, as with forwarded mail;"
    " 'postfix-idmx key new' makes one for a domain of yours"
)

ATTEMPTS = prometheus_client.Counter(
    "idmx_attempt_outcomes", "Outcomes of IDMX attempts, one for each recipient", ["outcome"]
)
HELD = prometheus_client.Gauge("idmx_held_deliveries", "Unfinished deliveries in the ledger")
REQUIRED_WAITING = prometheus_client.Gauge(
    "idmx_required_waiting", "Queued deliveries to domains in outbound.require"
)
ROUTES = prometheus_client.Gauge("idmx_routed_domains", "Domains routed to IDMX")
LOCAL_ERRORS = prometheus_client.Counter(
    "idmx_local_errors", "Messages deferred for a fault on this host, such as a full disk"
)
POST_SECONDS = prometheus_client.Histogram("idmx_post_seconds", "Duration of a POST")
_RECIPIENTS = prometheus_client.Counter("idmx_recipients", "Recipients by their path", ["path"])


class MailPath(enum.StrEnum):
    DIRECT = "direct"  # accepted over IDMX, by the milter
    TRANSPORT = "transport"  # accepted over IDMX, from the queue
    REJECTED = "rejected"
    FALLBACK = "fallback"
    SMTP = "smtp"  # submitted for a domain that is not routed to IDMX
    OBSERVED = "observed"  # would have gone over IDMX


class Counts:
    """All but `flush` may be called from any thread."""

    def __init__(self, store: Callable[[Tally], Awaitable[None]]) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._new: Counter[tuple[MailPath, str, str, int]] = Counter()
        for path in MailPath:
            _RECIPIENTS.labels(path)

    def add(self, path: MailPath, recipients: int = 1, domain: str = "", reason: str = "") -> None:
        """`reason` says why the mail goes by SMTP."""
        if recipients:
            with self._lock:
                self._new[path, domain, reason, 0] += recipients

    def add_accepted(self, path: MailPath, domain: str, seconds: float) -> None:
        """`seconds` is the time since the first attempt."""
        place = bisect.bisect_left(_LATENCY_BOUNDS, 1000 * seconds, hi=len(_LATENCY_BOUNDS) - 1)
        with self._lock:
            self._new[path, domain, "", _LATENCY_BOUNDS[place]] += 1

    async def flush(self) -> None:
        with self._lock:
            new, self._new = self._new, Counter()
        tally = Tally()
        for (path, domain, reason, within), recipients in new.items():
            _RECIPIENTS.labels(path).inc(recipients)
            # Domains that know no IDMX are many, and would crowd the others out.
            tally.paths[path, "" if path is MailPath.SMTP else domain] += recipients
            if within:
                tally.latencies[domain, within] += recipients
            if path in (MailPath.SMTP, MailPath.FALLBACK):
                kind = _kind_of(reason or NOT_ROUTED, domain)
                tally.reasons[kind] += recipients
                tally.examples[kind] = domain or tally.examples.get(kind, "")
        if new:
            await self._store(tally)


def _kind_of(reason: str, domain: str) -> str:
    """The reason, without what sets one recipient's domain apart from the next."""
    if reason.startswith(NO_KEY_FOR):  # strangers choose these domains
        return _NO_KEY
    words = _DETAILS_FOLLOW.sub(r"\1", reason).split()
    return " ".join(_without(domain, word) for word in words) if domain else " ".join(words)


def _without(domain: str, word: str) -> str:
    name = word.rstrip(",;:")
    is_inside = name == domain or name.endswith(f".{domain}")
    return name.removesuffix(domain) + "DOMAIN" + word[len(name) :] if is_inside else word

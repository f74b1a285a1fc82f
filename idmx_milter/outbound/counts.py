"""Counts of recipients by the path that their mail took, for `status` and for Prometheus."""

import enum
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence

import prometheus_client

KEPT_DAYS = 30

ATTEMPTS = prometheus_client.Counter(
    "idmx_attempt_outcomes", "Outcomes of IDMX attempts, one for each recipient", ["outcome"]
)
HELD = prometheus_client.Gauge("idmx_held_deliveries", "Unfinished deliveries in the ledger")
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
    """`add` may be called from any thread."""

    def __init__(
        self, store: Callable[[Sequence[tuple[int, str, str, int]]], Awaitable[None]]
    ) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._new: Counter[tuple[MailPath, str]] = Counter()
        for path in MailPath:
            _RECIPIENTS.labels(path)

    def add(self, path: MailPath, recipients: int = 1, domain: str = "") -> None:
        if recipients:
            with self._lock:
                self._new[path, domain] += recipients

    async def flush(self) -> None:
        with self._lock:
            new, self._new = self._new, Counter()
        for (path, _), recipients in new.items():
            _RECIPIENTS.labels(path).inc(recipients)
        day = int(time.time() // 86_400)
        await self._store([(day, *key, recipients) for key, recipients in new.items()])

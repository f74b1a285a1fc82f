"""The policy daemon's counts, for Prometheus."""

import asyncio

from prometheus_client import Counter

from idmx_milter.runtime.listen import Listen
from idmx_milter.runtime.metrics import serve_metrics

_LOOKUPS = Counter("idmx_policy_lookups", "Transport lookups by their answer", ["answer"])
_ANSWERS = {True: _LOOKUPS.labels("ok"), False: _LOOKUPS.labels("notfound")}


def count(found: bool) -> None:
    _ANSWERS[found].inc()


async def serve(first: Listen) -> None:
    """As a chore it is tried again while the port is still the predecessor's."""
    serve_metrics(first, "policy")
    await asyncio.Event().wait()

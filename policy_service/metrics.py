"""The policy daemon's counts, for Prometheus."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping

from prometheus_client import REGISTRY
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from idmx_milter.runtime.listen import Listen
from idmx_milter.runtime.metrics import serve_metrics


class _Lookups(Collector):
    def __init__(self, answers: Mapping[str, int]) -> None:
        self._answers = answers

    def collect(self) -> Iterator[CounterMetricFamily]:
        lookups = CounterMetricFamily(
            "idmx_policy_lookups", "Transport lookups by their answer", labels=["answer"]
        )
        for answer, count in self._answers.items():
            lookups.add_metric([answer], count)
        yield lookups


def publish(first: Listen, answers: Mapping[str, int]) -> Callable[[], Awaitable[None]]:
    """Returns a chore, which is tried again while the port is still the predecessor's."""
    REGISTRY.register(_Lookups(answers))

    async def serve() -> None:
        serve_metrics(first, "policy")
        await asyncio.Event().wait()

    return serve

"""The Prometheus endpoint. Each daemon has its own, on consecutive ports."""

from prometheus_client import start_http_server

from idmx_milter.runtime.errors import OperatorError
from idmx_milter.runtime.listen import Listen

DAEMONS = ("milter", "policy", "bridge")


def serve_metrics(first: Listen | None, daemon: str) -> None:
    if first is None:
        return
    listen = Listen(first.host, first.port + DAEMONS.index(daemon))
    try:
        start_http_server(listen.port, listen.host)
    except (OSError, OverflowError) as error:
        raise OperatorError(f"metrics.listen: cannot listen on {listen}: {error}") from None

"""The Prometheus endpoint. Each daemon has its own, on consecutive ports."""

from prometheus_client import start_http_server

from idmx_milter.config.model import Config, Listen
from idmx_milter.errors import OperatorError

DAEMONS = ("milter", "policy", "bridge")


def serve_metrics(config: Config, daemon: str) -> None:
    if config.metrics is None:
        return
    listen = Listen(config.metrics.host, config.metrics.port + DAEMONS.index(daemon))
    try:
        start_http_server(listen.port, listen.host)
    except (OSError, OverflowError) as error:
        raise OperatorError(f"metrics.listen: cannot listen on {listen}: {error}") from None

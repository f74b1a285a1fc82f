"""Redis servers and Sentinels on the lab's loopback."""

import contextlib

import redis

from idmx_milter.inbound.store.base import StoreError
from idmx_milter.inbound.store.redis_store import redis_fill
from idmx_milter.runtime.errors import OperatorError
from tests.lab.process import Process


def redis_problem(url, persistence="aof"):
    """What `doctor` would say of it."""
    try:
        redis_fill(url, persistence, 2**30)
    except (StoreError, OperatorError) as error:
        return str(error)
    return None


class Redis(Process):
    def __init__(self, lab, port, *settings, sentinel=False, password=None):
        (directory := lab.directory / f"redis-{port}").mkdir()
        lines = ["bind 127.0.0.1", f"port {port}", 'save ""', *settings]
        lines += [f"requirepass {password}"] if password else []
        lines += [] if sentinel else ["repl-diskless-sync-delay 0"]
        (directory / "conf").write_text("\n".join(lines) + "\n")
        command = ["redis-server", directory / "conf", *(["--sentinel"] if sentinel else [])]
        super().__init__(command, directory / "output", cwd=directory)
        self.port = port
        self.client = redis.Redis("127.0.0.1", port, password=password, retry=None)
        lab.on_exit(self.stop)
        self.start()

    def start(self):
        self.launch()
        self.wait_until(self._answers)

    def wait_until_in_step(self):
        self.wait_until(lambda: self.client.info().get("master_link_status") == "up")

    def _answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()

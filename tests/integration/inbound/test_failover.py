"""Redis with replicas: what is refused, and what a failover does to mail."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integration.inbound.redis_server import Redis, redis_problem
from tests.lab import wait_for
from tests.lab.client import Connection


@pytest.fixture(scope="module")
def host(lab):
    host = lab.host("b.test", receives=True)
    host.bridge.stop()
    return host


@contextlib.contextmanager
def bridge_on(host, url, persistence=None):
    host.configure(inbound={"store": url, "store_persistence": persistence})
    host.bridge.start()
    try:
        yield
    finally:
        host.bridge.stop()


def pair(lab, port, *settings, **options):
    primary = Redis(lab, port, *settings, **options)
    replica = Redis(lab, port + 1, f"replicaof 127.0.0.1 {port}", *settings, **options)
    replica.wait_until_in_step()
    return primary, replica


class Endpoint:
    """One address for whichever server is the primary, as a managed Redis has."""

    def __init__(self, lab, port, target):
        self.target = target  # of new connections; those that are open stay where they are
        self._listener = socket.create_server(("127.0.0.1", port))
        lab.on_exit(self._listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError), self._listener:
            while near := self._listener.accept()[0]:
                far = socket.create_connection(("127.0.0.1", self.target.port))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


def test_a_replica_is_noticed_and_left_for_the_new_primary(lab, host, sender):
    primary, replica = pair(lab, 7000)
    endpoint = Endpoint(lab, 7002, primary)
    with bridge_on(host, "redis://127.0.0.1:7002/0", "replicas"):
        original = sender.send(host, post := sender.post(host))
        assert original.results == ["accepted"]
        wait_for(lambda: replica.client.keys("idmx:1:key:*"), "replication")
        primary.client.execute_command("FAILOVER")
        host.wait_for_log("warning: store: Redis is a replica")
        assert sender.send(host, sender.post(host)).refusal == (503, "storage_unavailable")
        assert "Redis is a replica" in host.cli("doctor", check=False).stdout
        endpoint.target = replica
        wait_for(lambda: sender.send(host, sender.post(host)).status == 200, "the new primary")
        assert sender.send(host, post).body == original.body


def test_replicas_stand_in_for_the_append_only_file_only_if_the_operator_says_so(lab):
    primary, replica = pair(lab, 7010)
    url = "redis://127.0.0.1:7010/0"
    assert 'store_persistence = "replicas"' in redis_problem(url)
    assert wait_for(lambda: redis_problem(url, "replicas") is None)
    primary.client.config_set("min-replicas-to-write", 2)
    assert "Not enough good replicas" in redis_problem(url, "replicas")
    replica.stop()
    wait_for(lambda: "no replica is connected" in redis_problem(url, "replicas"))


def test_a_cluster_is_refused_by_name(lab, host):
    Redis(lab, 7020, "cluster-enabled yes", "appendonly yes")
    host.configure(inbound={"store": "redis://127.0.0.1:7020/0"})
    done = host.cli("bridge", check=False)
    assert done.returncode == 1 and "Redis Cluster is not supported" in done.stderr


def test_sentinels_that_are_down_are_named_in_one_short_line(lab):
    problem = redis_problem("redis+sentinel://127.0.0.1:7040,127.0.0.1:7041/mail")
    assert "127.0.0.1:7040" in problem and "127.0.0.1:7041" in problem and len(problem) < 400


def test_sentinel_replaces_a_primary_that_dies_under_load(lab, host, sender):
    primary, _ = pair(lab, 7030, "appendonly yes", "masterauth p@ss", password="p@ss")
    watch = ("monitor mail 127.0.0.1 7030 1", "auth-pass mail p@ss")
    times = ("down-after-milliseconds mail 3000", "failover-timeout mail 5000")
    lines = [f"sentinel {line}" for line in (*watch, *times)]
    sentinel = Redis(lab, 7032, *lines, sentinel=True, password="other")
    wait_for(
        lambda: [r for r in sentinel.client.sentinel_slaves("mail") if r["master-host"] != "?"],
        "Sentinel to find the replica",
    )
    assert "this is a Sentinel" in redis_problem("redis://:other@127.0.0.1:7032")
    answered, killed = [], threading.Event()

    def keep_sending(_):
        with Connection(lab, host) as link:
            left = 10
            while left and len(answered) < 500:
                post = sender.post(host)
                response = wait_for(lambda p=post: (r := link.send(p)).status != 503 and r, "mail")
                answered.append((post, response))
                left -= killed.is_set()

    # Nothing listens on the first port.
    url = "redis+sentinel://:p%40ss@127.0.0.1:7033,127.0.0.1:7032/mail/1?sentinel_password=other"
    with bridge_on(host, url), ThreadPoolExecutor(4) as threads:
        senders = threads.map(keep_sending, range(4))
        wait_for(lambda: len(answered) >= 20, "mail to flow")
        recoveries = len(host.log_lines("store: in order again"))
        primary.kill()
        killed.set()
        list(senders)
        wait_for(lambda: len(host.log_lines("store: in order again")) > recoveries)
        post, response = answered[-1]
        assert sender.send(host, post).body == response.body
    host.drain()
    assert all(response.results == ["accepted"] for _, response in answered)
    assert {len(host.mail(post.tag)) for post, _ in answered} == {1}

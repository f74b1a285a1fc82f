"""One delivery for each key, with either store; and what several bridges share through Redis."""

import asyncio
import contextlib
import signal
import sqlite3
import subprocess

import pytest
import redis

from idmx_milter.inbound.store.redis_store import RedisStore
from tests.formats.idempotency import FORMATS, RECORDS
from tests.integration.inbound.redis_server import Redis, redis_problem
from tests.integration.inbound.spam_milter import SpamFilter
from tests.lab import wait_for
from tests.lab.client import Connection, Post, Sender

URL = "redis://127.0.0.1/0"


@pytest.fixture(scope="module")
def server(lab):
    return Redis(lab, 6379, "appendonly yes", "appendfsync always")


def filtered_host(lab, domain, **inbound):
    host = lab.host(domain, receives=True, config={"inbound": inbound}, start=False)
    host.filter = SpamFilter(lab, host)
    host.start()
    return host


@pytest.fixture(scope="module")
def alone(lab):
    return filtered_host(lab, "alone.test")


@pytest.fixture(scope="module")
def first(lab, server):
    return filtered_host(lab, "b.test", store=URL)


@pytest.fixture(scope="module")
def second(lab, first):
    """Another host for the same domain, under the same name."""
    inbound = first.config["inbound"] | {"listen": f"{lab.new_address()}:443"}
    host = lab.host("b2.test", catch_all=True, config={"inbound": inbound})
    host.way_in = {"address": inbound["listen"].partition(":")[0]}
    return host


@pytest.fixture(params=["alone", "first"])
def host(request):
    return request.getfixturevalue(request.param)


def copies(post, *hosts):
    for host in hosts:
        host.drain()
    return sum(len(host.mail(post.tag)) for host in hosts)


def settled(sender, host, post, **connection):
    def answer():
        response = sender.send(host, post, **connection)
        return response.status != 503 and response

    return wait_for(answer, "an answer other than 503")


def test_a_retry_gets_the_same_bytes_even_after_a_crash(host, sender):
    post = sender.post(host, ["bob", "nobody", "no-one"])
    original = sender.send(host, post)
    host.bridge.kill()
    host.bridge.start()
    again = sender.sign(
        host, post.body, {"idempotency-key": post.headers["idempotency-key"]}, age=9
    )
    assert sender.send(host, again).body == original.body
    assert copies(post, host) == 1


def test_a_key_belongs_to_one_content_of_one_domain(lab, host, sender):
    key = {"idempotency-key": "same"}
    post = sender.post(host, headers=key)
    assert sender.send(host, post).results == ["accepted"]
    other = sender.post(host, headers=key)
    assert sender.send(host, other).refusal == (409, "idempotency_conflict")
    assert sender.send(host, Post(post.headers, other.body)).refusal == (401, "digest_mismatch")
    assert copies(other, host) == 0
    _, tag = Sender(lab, f"for.{host.domain}").deliver(host, headers=key)
    host.wait_for_mail(tag)


def test_a_refused_request_does_not_use_its_key_up(host, sender):
    key = {"idempotency-key": "refused"}
    assert sender.send(host, sender.post(host, ["bob@far.test"], headers=key)).status == 403
    assert sender.deliver(host, headers=key)[0] == ["accepted"]


def test_a_sender_that_hangs_up_in_mid_injection_gets_its_answer_later(lab, host, sender):
    post = sender.post(host)
    with host.filter.holding(post.tag) as wait_until_held:
        with Connection(lab, host) as link:
            link.write(link.begin(post), post.body, end=True)
            wait_until_held()
        response = sender.send(host, post)
        assert response.refusal == (503, "in_progress")
        assert response.headers["retry-after"]
    assert settled(sender, host, post).results == ["accepted"]
    assert copies(post, host) == 1


def test_no_key_is_stuck_after_a_crash(lab, host, sender):
    post = sender.post(host)
    with Connection(lab, host) as link:
        link.write(link.begin(post), post.body[:-1])
        sender.deliver(host)
        assert sender.send(host, post).refusal == (503, "in_progress")
        host.bridge.kill()
    host.bridge.start()
    assert settled(sender, host, post).results == ["accepted"]
    assert copies(post, host) == 1


def test_a_record_that_cannot_be_written_is_kept_and_stops_new_mail(alone, sender):
    post, later = sender.post(alone), sender.post(alone)
    database = sqlite3.connect(alone.state_dir / "inbound/idempotency.sqlite", isolation_level=None)
    database.execute("CREATE TRIGGER t BEFORE INSERT ON record BEGIN SELECT RAISE(FAIL, 'x'); END")
    original = sender.send(alone, post)
    assert original.results == ["accepted"]
    assert sender.send(alone, post).body == original.body
    assert sender.send(alone, later).refusal == (503, "storage_unavailable")
    database.execute("DROP TRIGGER t")
    database.close()
    assert sender.send(alone, later).results == ["accepted"]
    alone.bridge.kill()
    alone.bridge.start()
    assert sender.send(alone, post).body == original.body
    assert copies(post, alone) == copies(later, alone) == 1


def test_two_bridges_given_one_delivery_at_once_deliver_it_once(lab, first, second, sender):
    with Connection(lab, first) as one, Connection(lab, first, **second.way_in) as two:
        for _ in range(10):
            post = sender.post(first)
            streams = [(link, link.begin(post)) for link in (one, two)]
            for link, stream in streams:
                link.write(stream, post.body, end=True)
            statuses = sorted(link.response(stream).status for link, stream in streams)
            assert statuses in ([200, 200], [200, 503])
            assert one.send(post).body == two.send(post).body
            assert copies(post, first, second) == 1


def test_a_bridge_that_lost_its_claim_does_not_deliver(lab, first, second, sender):
    post = sender.post(first)
    name = f"idmx:1:key:a.test/{post.headers['idempotency-key']}"
    with Connection(lab, first) as link, redis.from_url(URL) as store:
        link.write(stream := link.begin(post), post.body[:-1])
        wait_for(lambda: store.delete(name), "the claim")
        assert sender.send(first, post, **second.way_in).results == ["accepted"]
        link.write(stream, post.body[-1:], end=True)
        assert link.response(stream).refusal == (503, "in_progress")
        assert store.ttl(name) > 7 * 86_400
    assert copies(post, first, second) == 1


def test_a_claim_is_renewed_while_its_request_runs(lab, first, sender):
    post = sender.post(first)
    name = f"idmx:1:key:a.test/{post.headers['idempotency-key']}"
    with Connection(lab, first) as link, redis.from_url(URL) as store:
        link.write(link.begin(post), post.body[:-1])
        claimed_until = wait_for(lambda: max(store.pexpiretime(name), 0), "the claim")
        wait_for(lambda: store.pexpiretime(name) > claimed_until, "the renewal")


def test_the_rate_limit_is_shared(lab, first, second):
    eager = Sender(lab, "eager.test")
    assert second.configure(inbound={"messages_per_minute": 2})
    assert [eager.deliver(first)[0] for _ in range(2)] == [["accepted"]] * 2
    response = eager.send(first, eager.post(first), **second.way_in)
    assert response.refusal == (429, "too_many_messages")
    assert 1 <= int(response.headers["retry-after"]) <= 60
    assert second.configure(inbound={"messages_per_minute": None})


def test_without_redis_the_answer_is_503_and_nothing_is_doubled(lab, server, first, sender):
    caught, later = sender.post(first), sender.post(first)
    with Connection(lab, first) as link:
        with first.filter.holding(caught.tag) as wait_until_held:
            link.write(stream := link.begin(caught), caught.body, end=True)
            wait_until_held()
            server.kill()
        original = link.response(stream)
    assert original.results == ["accepted"]
    assert sender.send(first, later).refusal == (503, "storage_unavailable")
    server.start()
    assert settled(sender, first, later).results == ["accepted"]
    server.kill()
    first.bridge.kill()
    first.bridge.start()
    assert sender.send(first, caught).refusal == (503, "storage_unavailable")
    server.start()
    assert settled(sender, first, caught).body == original.body
    assert copies(caught, first) == copies(later, first) == 1


def test_a_silent_redis_is_a_503(server, first, sender):
    server.signal(signal.SIGSTOP)
    try:
        assert sender.send(first, sender.post(first)).refusal == (503, "storage_unavailable")
    finally:
        server.signal(signal.SIGCONT)


@pytest.mark.parametrize(
    "url",
    [
        "redis://127.0.0.1:port/0",
        "redis://127.0.0.1/0?colour=red",
        "redis+sentinel://127.0.0.1",
        "redis+sentinel://a,,b/mail",
        "redis+sentinel://a/mail?colour=red",
    ],
)
def test_a_bad_url_is_explained(server, url):
    assert "expected a URL" in redis_problem(url)


@pytest.mark.parametrize("number", [1, 2])
def test_records_of_each_format_open_whole(server, number):
    async def stored():
        async with contextlib.aclosing(RedisStore(URL, "aof")) as store:
            return {name: await store.claim(name) for name in RECORDS[number]}

    dump = (FORMATS / f"idempotency-{number}.redis").read_bytes()
    subprocess.run(["redis-cli"], input=dump, capture_output=True, check=True)
    assert asyncio.run(stored()) == RECORDS[number]


def test_a_redis_near_its_maxmemory_takes_no_new_mail_but_replays(server, first, sender):
    original = sender.send(first, post := sender.post(first))
    server.client.set("padding", bytes(20 * 2**20))
    wait_for(lambda: server.client.info()["used_memory"] < 30 * 2**20, "buffers to shrink")

    def refused():
        server.client.config_set("maxmemory", int(server.client.info()["used_memory"] * 1.05))
        response = sender.send(first, sender.post(first))
        return response.refusal == (503, "store_full") and "is full" in response.json["detail"]

    wait_for(refused)
    assert sender.send(first, post).body == original.body
    server.client.config_set("maxmemory", 0)
    server.client.delete("padding")
    assert settled(sender, first, sender.post(first)).results == ["accepted"]


def test_a_redis_that_may_forget_is_refused(first, second, sender):
    with redis.from_url(URL) as store:
        store.config_set("maxmemory-policy", "volatile-lru", "appendonly", "no")
    wait_for(lambda: sender.send(first, sender.post(first)).status == 503)
    second.bridge.stop()
    done = second.cli("bridge", check=False)
    assert done.returncode == 1
    assert "maxmemory-policy noeviction" in done.stderr and "appendonly yes" in done.stderr

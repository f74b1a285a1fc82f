"""Past a limit comes a quick refusal, and other senders are not affected."""

import contextlib
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from idmx_milter.inbound.store.sqlite_store import FILE_NAME
from tests.integration.inbound.dead_dns import dead_zone
from tests.lab import wait_for
from tests.lab.client import Connection, Sender
from tests.lab.namespace import run

MIB = 2**20


@pytest.fixture(scope="module")
def host(lab):
    host = lab.host("b.test", receives=True, start=False)
    host.postconf(header_checks="regexp:{{/^X-Discard:/ DISCARD}}")
    host.start()
    return host


def stall(link, signer, host, count, length=1000):
    """Starts uploads that go no further, and waits until the bridge is at work on each."""
    first = wait_for(lambda: (r := link.send(signer.post(host))).status != 503 and r)
    assert first.results == ["accepted"]  # the key is now known
    posts = [signer.post(host, headers={"content-length": str(length)}) for _ in range(count)]
    streams = [link.begin(post) for post in posts]
    link.request("GET", "/v1/capabilities")
    return streams


def spool_files(host):
    return host.bridge.nameless_files(host.state_dir / "inbound")


def test_refusals_in_mid_upload_leave_other_streams_alone(lab, host, sender):
    good, forged = sender.post(host), sender.post(host, text=bytes(5 * MIB), age=999)
    huge = sender.post(host, text=bytes(5 * MIB), headers={"content-length": str(100 * MIB)})
    with Connection(lab, host) as link:
        link.write(stream := link.begin(good), good.body[:100])
        for _ in range(5):
            assert link.send(huge).refusal == (413, "message_too_large")
            assert link.send(forged).refusal == (401, "invalid_signature")
        link.write(stream, good.body[100:], end=True)
        assert link.response(stream).results == ["accepted"]


def test_an_unverified_sender_is_refused_before_its_body(lab, host):
    impostor = Sender(lab, "a.test", publish=False)
    with Connection(lab, host) as link:
        stream = link.begin(impostor.post(host, text=bytes(MIB)))
        assert link.response(stream).status == 401


def test_an_oversized_header_block_is_refused(lab, host):
    with Connection(lab, host) as link:
        assert link.request("GET", "/v1/capabilities", {"x-pad": "a" * 30_000}).status == 200
        assert link.request("GET", "/v1/capabilities", {"x-pad": "a" * 34_000}).status == 431


def test_a_broken_upload_leaves_nothing(lab, host, sender):
    post = sender.post(host, text=b"line\r\n" * 200_000)
    with Connection(lab, host) as link:
        link.write(link.begin(post), post.body[:-50])
        wait_for(lambda: spool_files(host), "the spool file")
    wait_for(lambda: not spool_files(host), "the spool file to go")
    assert not host.mail(post.tag)
    assert sender.send(host, post).results == ["accepted"]


def test_a_silent_upload_is_ended(host, limit, stranger):
    limit(body_timeout="1s")
    signer, link = stranger(host)
    [stream] = stall(link, signer, host, 1)
    assert link.response(stream).refusal == (503, "body_incomplete")


def test_a_trickling_upload_is_ended(host, limit, stranger):
    limit(body_timeout="1s")
    signer, link = stranger(host)
    [stream] = stall(link, signer, host, 1)

    def trickle():
        link.write(stream, b"x")
        return host.log_lines(signer.domain, "too slowly")

    wait_for(trickle)
    assert link.response(stream).refusal == (503, "body_incomplete")


def test_silent_uploads_get_a_share_of_the_requests_and_make_way_for_others(host, limit, stranger):
    limit(requests_in_flight=8)
    hoarders = [stranger(host) for _ in range(4)]
    stalled = [stall(link, signer, host, 2) for signer, link in hoarders]
    for signer, link in hoarders:
        assert link.send(signer.post(host)).refusal == (429, "too_much_at_once")
    honest, link = stranger(host)
    assert link.send(honest.post(host)).results == ["accepted"]
    assert hoarders[0][1].answered(stalled[0]).refusal == (503, "displaced")


def test_one_silent_upload_from_each_of_many_addresses_makes_way_too(host, limit, stranger):
    limit(requests_in_flight=4)
    for signer, link in [stranger(host) for _ in range(4)]:
        stall(link, signer, host, 1)
    honest, link = stranger(host)
    post = honest.post(host)
    assert wait_for(lambda: link.send(post).status == 200, "a place", timeout=20)


def test_spool_space_that_is_only_announced_makes_way(host, limit, stranger):
    limit(spool_mib=64)
    hoarders = [stranger(host) for _ in range(2)]
    stalled = [stall(link, signer, host, 2, length=16 * MIB - 2000) for signer, link in hoarders]
    honest, link = stranger(host)
    assert link.send(honest.post(host, text=b"line\r\n" * 2000)).results == ["accepted"]
    assert hoarders[0][1].answered(stalled[0]).refusal == (503, "displaced")


def test_spool_space_is_shared_out(host, limit, stranger, sender):
    limit(spool_mib=64)
    signer, link = stranger(host)
    _, second = stall(link, signer, host, 2, length=20 * MIB)
    assert link.response(second).refusal == (429, "too_much_at_once")
    assert sender.deliver(host)[0] == ["accepted"]


def test_a_domain_over_its_rate_still_gets_its_stored_answers(host, limit, stranger):
    limit(messages_per_minute=2)
    signer, link = stranger(host)
    posts = [signer.post(host) for _ in range(3)]
    *taken, refused = [link.send(post) for post in posts]
    assert [response.status for response in taken] == [200, 200]
    assert refused.refusal == (429, "too_many_messages")
    assert 1 <= int(refused.headers["retry-after"]) <= 60
    assert link.send(posts[0]).body == taken[0].body
    other, other_link = stranger(host)
    assert other_link.send(other.post(host)).status == 200


def test_an_address_that_keeps_failing_gets_no_more_lookups(lab, host, limit, stranger):
    limit(failures_per_minute=3)
    signer, link = stranger(host)
    newcomer, other_link = stranger(host)
    assert link.send(signer.post(host)).status == 200
    assert [link.send(signer.post(host, age=999)).status for _ in range(4)] == [401] * 3 + [429]
    assert link.send(newcomer.post(host)).refusal == (429, "too_many_failures")
    assert link.send(signer.post(host)).status == 200
    assert other_link.send(newcomer.post(host)).status == 200


def test_requests_for_keys_in_dead_dns_get_a_share_and_make_way_for_others(lab, host, stranger):
    links = [stranger(host)[1] for _ in range(2)]
    honest, honest_link = stranger(host)
    posts = [Sender(lab, f"n{n}.dead.test", publish=False).post(host) for n in range(65)]
    with dead_zone("dead.test"):
        waiting = [[link.begin(post) for post in posts] for link in links]
        for link, streams in zip(links, waiting, strict=True):
            assert link.response(streams.pop()).refusal == (429, "too_much_at_once")
        assert honest_link.send(honest.post(host)).results == ["accepted"]
        assert links[0].answered(waiting[0]).refusal == (503, "displaced")


def test_a_sender_who_guesses_addresses_is_slowed_down(lab, host, limit, stranger):
    limit(rejections_per_minute=50)
    guesser, link = stranger(host)
    guesses = guesser.post(host, [f"guess{number}" for number in range(99)] + ["bob"])
    answer = link.send(guesses)
    assert answer.results == ["rejected recipient_not_found"] * 99 + ["accepted"]
    refused = link.send(guesser.post(host))
    assert refused.refusal == (429, "too_many_rejections")
    assert 1 <= int(refused.headers["retry-after"]) <= 60
    assert link.send(guesses).body == answer.body
    other, other_link = stranger(host)
    assert link.send(other.post(host)).status == other_link.send(guesser.post(host)).status == 429
    assert other_link.send(other.post(host)).results == ["accepted"]
    host.wait_for_log(guesser.domain, "rejected 89 more unknown recipients")
    assert len(host.log_lines("postfix-idmx/bridge", guesser.domain, "to=<")) == 11


def test_size_and_recipients_are_limited_as_advertised(host, limit, stranger):
    limit(max_message_size=25 * MIB, max_recipients=101)
    signer, link = stranger(host)
    advertised = link.request("GET", "/v1/capabilities").json
    assert (advertised["max_message_size"], advertised["max_recipients"]) == (25 * MIB, 101)
    large = signer.post(host, headers={"content-length": str(25 * MIB + 1)})
    assert link.response(link.begin(large)).refusal == (413, "message_too_large")
    names = ["bob", *(f"bob+{number}" for number in range(101))]
    assert link.send(signer.post(host, names)).refusal == (400, "invalid_envelope")
    assert len(link.send(signer.post(host, names[:101])).results) == 101


def test_a_size_that_postfix_would_not_take_is_not_advertised(host, limit, stranger):
    limit(max_message_size=100 * MIB)
    _, link = stranger(host)
    assert link.request("GET", "/v1/capabilities").json["max_message_size"] < 27 * MIB
    assert "inbound.max_message_size is 104857600, but" in host.cli("doctor", check=False).stdout


def test_a_store_that_fills_is_rationed_and_then_closed_but_forgets_nothing(host, limit, stranger):
    def pad_to(size):
        with contextlib.closing(sqlite3.connect(host.state_dir / "inbound" / FILE_NAME)) as store:
            store.execute("DELETE FROM record WHERE name_hash = 'padding'")
            row = int(time.time()), bytes(size)
            store.execute("INSERT INTO record VALUES ('padding', ?, '', ?)", row)
            store.commit()

    def refusal(signer, link):
        response = link.send(signer.post(host))
        return response.status != 200 and response.refusal

    limit(store_mib=1)
    eager, other, last = (stranger(host) for _ in range(3))
    signer, link = eager
    original = link.send(post := signer.post(host))
    pad_to(800_000)
    assert wait_for(lambda: refusal(*eager), "the ration") == (503, "store_full")
    assert not refusal(*other)
    pad_to(MIB)
    wait_for(lambda: refusal(*last) and host.log_lines("deliveries is full"), "a full store")
    assert "records is full" in host.cli("doctor", check=False).stdout
    assert link.send(post).body == original.body
    pad_to(0)
    wait_for(lambda: not refusal(*last), "room")


def test_twenty_large_uploads_at_once_take_under_6_mib_each(lab, host, sender):
    text = (b"x" * 998 + b"\r\n") * 26_200
    body = sender.post(host, text=text, fields=b"X-Discard: yes\r\n").body
    links = [Connection(lab, host) for _ in range(20)]
    before = host.bridge.memory()

    def upload(link):
        with link:
            return link.send(sender.sign(host, body)).results

    with ThreadPoolExecutor(len(links)) as threads:
        assert list(threads.map(upload, links)) == [["accepted"]] * 20
    assert host.bridge.memory("VmHWM") - before < 20 * 6 * MIB
    assert not spool_files(host)
    wait_for(
        lambda: host.bridge.memory() < min(before + 15 * MIB, 90 * MIB), "the memory to be returned"
    )


def test_a_full_disk_defers_mail(host, sender):
    directory = host.state_dir / "inbound"
    host.bridge.stop()
    run("mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", directory)
    host.bridge.start()
    post = sender.post(host, text=b"line\r\n" * 400_000)
    assert sender.send(host, post).refusal == (503, "storage_unavailable")
    run("mount", "-o", "remount,size=16m", directory)
    assert sender.send(host, post).results == ["accepted"]
    host.drain()
    assert len(host.mail(post.tag)) == 1

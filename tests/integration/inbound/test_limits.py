"""Past a limit comes a quick refusal, and other senders are not affected."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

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


@pytest.fixture
def limit(host):
    changed = {}

    def change(**limits):
        changed.update(limits)
        assert host.configure(inbound=limits)

    yield change
    assert host.configure(inbound=dict.fromkeys(changed))


@pytest.fixture
def stranger(lab):
    """A new domain and a new address. Gives the domain and a connection from that address."""
    with contextlib.ExitStack() as links:

        def connect(host):
            source = lab.new_address()
            signer = Sender(lab, f"s{source.replace('.', '-')}.test")
            return signer, links.enter_context(Connection(lab, host, source))

        yield connect


def stall(link, signer, host, count, length=1000):
    """Starts uploads that go no further, and waits until the bridge is at work on each."""
    assert link.send(signer.post(host)).results == ["accepted"]  # the key is now known
    posts = [signer.post(host, headers={"content-length": str(length)}) for _ in range(count)]
    streams = [link.begin(post) for post in posts]
    link.request("GET", "/v1/capabilities")
    return streams


def spool_files(host):
    targets = []
    for descriptor in Path(f"/proc/{host.bridge.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(str(descriptor.readlink()))
    return [name for name in targets if "/inbound/" in name and name.endswith("(deleted)")]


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


def test_slow_clients_get_a_share_of_the_requests_and_no_more(host, limit, stranger):
    limit(requests_in_flight=8)
    for _ in range(4):
        signer, link = stranger(host)
        stall(link, signer, host, 2)
        assert link.send(signer.post(host)).refusal == (429, "too_much_at_once")
    last, other_link = stranger(host)
    assert other_link.send(last.post(host)).refusal == (503, "busy")
    link.socket.close()
    wait_for(lambda: other_link.send(last.post(host)).status == 200)


def test_one_address_cannot_hoard_connections(lab, host, sender):
    source = lab.new_address()
    with contextlib.ExitStack() as links:
        for _ in range(300):
            links.enter_context(socket.create_connection((host.address, 443), 30, (source, 0)))
        assert sender.deliver(host)[0] == ["accepted"]
        host.wait_for_log(f"{source} has too many connections")
        wait_for(lambda: host.bridge.descriptors() < 300, "the surplus to close", timeout=5)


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


def test_a_silent_nameserver_holds_up_only_so_many_requests(lab, host, stranger):
    signer, link = stranger(host)
    assert link.send(signer.post(host)).status == 200
    posts = [Sender(lab, f"n{n}.test", publish=False).post(host) for n in range(65)]
    lab.dns.stop()
    try:
        streams = [link.begin(post) for post in posts]
        assert link.response(streams[-1]).refusal == (429, "too_much_at_once")
        assert link.send(signer.post(host)).status == 200
    finally:
        lab.dns.publish()


def test_twenty_large_uploads_at_once_fit_in_150_mib(lab, host, sender):
    text = (b"x" * 998 + b"\r\n") * 26_200
    body = sender.post(host, text=text, fields=b"X-Discard: yes\r\n").body
    links = [Connection(lab, host) for _ in range(20)]

    def upload(link):
        with link:
            return link.send(sender.sign(host, body)).results

    with ThreadPoolExecutor(len(links)) as threads:
        assert list(threads.map(upload, links)) == [["accepted"]] * 20
    assert host.bridge.memory("VmHWM") < 150 * MIB
    assert not spool_files(host)
    wait_for(lambda: host.bridge.memory() < 90 * MIB, "the memory to be returned")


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

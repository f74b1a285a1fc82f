"""No crash loses a message, or doubles one that IDMX accepted."""

import shutil
import signal
import smtplib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integration.outbound.helpers import one_request
from tests.lab import compose, new_tag, wait_for
from tests.lab.answers import accept, after, capabilities, hang, hang_up, problem


def sending_in_background(sender, receiver, pool):
    return pool.submit(sender.send, f"bob@{receiver.domain}")


@pytest.fixture
def pool():
    with ThreadPoolExecutor(1) as pool:
        yield pool


def restart(daemon):
    daemon.kill()
    daemon.start()


def test_killed_before_the_post(sender, routed, mx, way_out, pool):
    receiver = routed(capabilities=capabilities({"cache-control": "no-store"}))
    receiver.capabilities, fetched = hang, len(receiver.gets)
    tag = sending_in_background(sender, receiver, pool)
    wait_for(lambda: len(receiver.gets) > fetched)
    receiver.capabilities = capabilities()
    restart(sender.milter)
    tag = tag.result()
    sender.drain()
    assert len(receiver.posts_of(tag)) == 1
    assert not mx.mail(tag)


def test_killed_during_the_post(sender, routed, mx, way_out, pool):
    receiver = routed(hang, accept)
    tag = sending_in_background(sender, receiver, pool)
    wait_for(lambda: receiver.posts and receiver.posts[0].complete.is_set())
    restart(sender.milter)
    tag = tag.result()
    sender.drain()
    assert len(receiver.posts) == 2
    assert one_request(receiver.posts)
    assert not mx.mail(tag)


def test_killed_after_the_receivers_200(sender, routed, mx, way_out, pool):
    answered = threading.Event()

    async def accept_unheard(exchange):
        await exchange.complete.wait()
        sender.milter.signal(signal.SIGSTOP)
        await accept(exchange)
        answered.set()

    receiver = routed(accept_unheard, accept)
    tag = sending_in_background(sender, receiver, pool)
    assert answered.wait(30)
    restart(sender.milter)
    tag = tag.result()
    sender.drain()
    assert one_request(receiver.posts)
    assert len(sender.log_lines(f"bob@{receiver.domain}", "status=sent")) == 1
    assert not mx.mail(tag)


def test_a_request_in_doubt_is_repeated_before_it_falls_back(sender, routed, mx):
    receiver = routed(problem(503, "temporary_failure"), hang, accept)
    tag = sender.send(f"bob@{receiver.domain}")
    wait_for(lambda: len(receiver.posts_of(tag)) == 2)
    sender.milter.kill()
    sender.configure(testing={"fallback_window": "0.1s"})
    sender.milter.start()
    sender.drain()
    sender.configure(testing={"fallback_window": "1h"})
    assert len(receiver.posts) == 3
    assert not mx.mail(tag)


def test_killed_during_the_hand_over_to_smtp(sender, routed, mx):
    receiver = routed(problem(404, "unsupported_version", versions=["v2"]), accept)
    smtpd = sender.queue_dir / "public/idmx-fallback"
    real = smtpd.rename(smtpd.with_name("real"))
    with socket.socket(socket.AF_UNIX) as mute:
        mute.bind(str(smtpd))
        mute.listen()
        mute.settimeout(30)
        tag = sender.send(f"bob@{receiver.domain}")
        with mute.accept()[0]:
            sender.milter.kill()
    real.replace(smtpd)
    sender.milter.start()
    sender.drain()
    assert len(mx.wait_for_mail(tag)) == 1
    assert len(receiver.posts) == 1  # although it would now accept


def test_an_answer_that_outlasts_the_milter_is_not_asked_for_again(sender, routed):
    sender.configure(outbound={"direct": "auto"})
    release = threading.Event()
    receiver = routed(after(release))
    sender.send(f"bob@{receiver.domain}")
    release.set()
    sender.drain()
    assert len(receiver.posts) == 1
    sender.wait_for_log("postfix/idmx/lmtp", f"bob@{receiver.domain}", "status=sent")


def test_postfix_restarts_before_it_hears_the_result(sender, routed, mx):
    release = threading.Event()
    receiver = routed(after(release))
    tag = sender.send(f"bob@{receiver.domain}", by="sendmail")
    wait_for(lambda: receiver.posts)
    sender.stop_postfix()
    release.set()
    sender.start_postfix()
    sender.drain()
    assert len(receiver.posts) == 1
    assert not mx.mail(tag)


def test_mail_deferred_by_a_dead_daemon_goes_as_soon_as_it_is_back(sender, routed):
    receiver = routed()
    sender.milter.kill()
    tag = sender.send(f"bob@{receiver.domain}", by="sendmail")
    sender.wait_for_deferral(f"bob@{receiver.domain}")
    sender.milter.start()
    sender.drain()
    assert len(receiver.posts_of(tag)) == 1


def test_stopping_lets_a_delivery_finish(sender, routed):
    release = threading.Event()
    receiver = routed(after(release))
    sender.send(f"bob@{receiver.domain}", by="sendmail")
    wait_for(lambda: receiver.posts)
    sender.milter.signal(signal.SIGTERM)
    wait_for(lambda: sender.milter.output().endswith("stopping\n"))
    release.set()
    assert sender.milter.popen.wait(30) == 0
    sender.drain()
    sender.milter.start()
    assert len(receiver.posts) == 1


def test_no_delivery_starts_while_it_is_stopping(sender, routed):
    release = threading.Event()
    receiver = routed(after(release))
    sender.send(f"bob@{receiver.domain}", by="sendmail")
    wait_for(lambda: receiver.posts)
    lmtp = smtplib.LMTP(str(sender.queue_dir / "idmx/lmtp"))
    sender.milter.signal(signal.SIGTERM)
    wait_for(lambda: sender.milter.output().endswith("stopping\n"))
    with pytest.raises(smtplib.SMTPDataError, match=r"451.*is stopping"):
        lmtp.sendmail("alice@a.test", f"carol@{receiver.domain}", b"\r\n")
    release.set()
    assert sender.milter.popen.wait(30) == 0
    sender.drain()
    sender.milter.start()
    assert len(receiver.posts) == 1


@pytest.mark.parametrize("damage", ["deleted", "garbage"])
def test_the_cache_is_not_needed(sender, routed, mx, damage):
    receiver = routed(hang_up)
    tag = sender.send(f"bob@{receiver.domain}")
    sender.wait_for_deferral(f"bob@{receiver.domain}")
    cache = sender.state_dir / "outbound/cache"
    if damage == "deleted":
        with sender.milter.frozen():
            shutil.rmtree(cache)
    else:
        sender.milter.kill()
        for path in cache.iterdir():
            path.write_bytes(b"garbage" * 1000)
        sender.milter.start()
    receiver.answers = [accept]
    sender.drain()
    assert one_request(receiver.posts)
    assert not mx.mail(tag)
    file = cache / "cache.db"
    wait_for(lambda: file.exists() and file.read_bytes().startswith(b"SQLite"), "a new cache")


def test_a_client_that_leaves_in_mid_message_sends_nothing(sender, routed):
    sender.configure(outbound={"direct": "auto"})
    receiver, tag = routed(), new_tag()
    with sender.smtp() as client:
        client.ehlo()
        client.mail("alice@a.test")
        client.rcpt(f"bob@{receiver.domain}")
        client.docmd("DATA")
        client.send(compose("alice@a.test", tag))
        client.close()
    whole = sender.send(f"bob@{receiver.domain}")
    assert receiver.posts == receiver.posts_of(whole) != []

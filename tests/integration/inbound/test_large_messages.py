"""Postfix gets a large message as it arrives, and queues it only once it is verified."""

import pytest

from tests.lab import wait_for
from tests.lab.client import Connection

# Lines of every length up to past Postfix's own limit, with dots and a last one that is 8-bit.
TEXT = b"".join(b"." * length + b"\r\n" for length in range(2200)) + "Grüße\r\n".encode()


@pytest.fixture(scope="module")
def host(lab):
    host = lab.host("b.test", receives=True, start=False)
    host.postconf(
        smtpd_data_restrictions="reject_unauth_pipelining,"
        " check_sender_access inline:{data@a.test=REJECT}",
        header_checks="regexp:{{/^X-Spam:/ REJECT}}",
    )
    host.start()
    return host


@pytest.fixture
def link(lab, host):
    with Connection(lab, host) as link:
        yield link


class HalfSent:
    def __init__(self, host, link, post):
        self._host, self._link, self._known = host, link, len(host.log())
        self._stream, self.rest = link.begin(post), post.body[len(post.body) // 2 :]
        link.write(self._stream, post.body[: len(post.body) // 2])

    def log(self):
        return self._host.log()[self._known :]

    def wait_for_log(self, text):
        wait_for(lambda: text in self.log(), f"a log line with {text}")

    def finish(self):
        self._link.write(self._stream, self.rest, end=True)
        return self._link.response(self._stream)


def assert_arrives_once_and_whole(host, post):
    host.wait_for_mail(post.tag)
    host.drain()
    [mail] = host.mail(post.tag)
    assert mail.by_idmx and mail.body == TEXT.replace(b"\r\n", b"\n")


def test_postfix_has_the_start_before_the_end_is_sent(host, link, sender):
    upload = HalfSent(host, link, post := sender.post(host, ["bob", "nemo"], text=TEXT))
    upload.wait_for_log(f"message-id=<{post.tag}")
    assert upload.finish().results == ["accepted", "rejected recipient_not_found"]
    assert_arrives_once_and_whole(host, post)


def test_a_wrong_last_byte_queues_nothing(host, link, sender):
    upload = HalfSent(host, link, post := sender.post(host, text=TEXT))
    upload.wait_for_log(f"message-id=<{post.tag}")
    upload.rest = upload.rest.replace(b"e\r\n", b"E\r\n")
    assert upload.finish().refusal == (401, "digest_mismatch")
    upload.wait_for_log("lost connection after BDAT")
    host.drain()
    assert not host.mail(post.tag)


def test_a_silent_upload_loses_its_session_but_not_its_message(host, link, sender):
    upload = HalfSent(host, link, post := sender.post(host, text=TEXT))
    upload.wait_for_log("lost connection after BDAT")
    assert upload.finish().results == ["accepted"]
    assert_arrives_once_and_whole(host, post)


@pytest.mark.parametrize(
    "mail",
    [{"to": ["nemo"]}, {"sender": "data"}, {"fields": b"X-Spam: 1\r\n"}, {"sender": "x@c.test"}],
    ids=["recipient", "data", "content", "envelope"],
)
def test_a_refusal_is_that_of_a_small_message(host, link, sender, mail):
    small, large = (link.send(sender.post(host, text=text, **mail)) for text in (b"Hi\r\n", TEXT))
    assert b"accepted" not in small.body
    assert large.body.replace(*(r.headers["x-request-id"].encode() for r in (large, small))) == (
        small.body
    )


def test_a_wrong_digest_comes_before_postfixs_refusal(host, link, sender):
    upload = HalfSent(host, link, sender.post(host, ["nemo"], text=TEXT))
    upload.wait_for_log("User unknown")
    upload.rest = upload.rest.replace(b"e\r\n", b"E\r\n")
    assert upload.finish().refusal == (401, "digest_mismatch")


@pytest.mark.parametrize(
    "setting", [{"default_process_limit": "3"}, {"smtpd_client_message_rate_limit": "1"}], ids=str
)
def test_scarce_sessions_and_rate_limits_wait_for_the_whole_message(host, link, sender, setting):
    host.postconf(**setting)
    assert host.bridge.reload()
    try:
        upload = HalfSent(host, link, sender.post(host, text=TEXT))
        assert upload.finish().results == ["accepted"]
        upload.wait_for_log("mail=1 rcpt=1 bdat=1 quit=1")
    finally:
        host.postconf("-X", *setting)
        assert host.bridge.reload()

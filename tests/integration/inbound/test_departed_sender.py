"""A sender that leaves without an answer may turn to SMTP, so its message must not be queued."""

import contextlib
import http.client

import pytest
from h2.errors import ErrorCodes

from tests.lab import OUTSIDE, wait_for
from tests.lab.client import Connection

BEHIND_PROXY = {
    "listen": "127.0.0.1:8080",
    "tls": False,
    "trusted_proxies": ["127.0.0.1"],
} | dict.fromkeys(("certificate", "private_key"))
VIA_PROXY = {"address": "127.0.0.1", "port": 8080, "tls": False, "source": "127.0.0.1"}


@pytest.fixture(scope="module")
def host(lab):
    main = {"smtpd_recipient_restrictions": "warn_if_reject reject, sleep 2"}
    return lab.host("b.test", receives=True, main=main, config={"inbound": BEHIND_PROXY})


@contextlib.contextmanager
def hang_up(lab, host, post, until_offered):
    with Connection(lab, host, **VIA_PROXY) as link:
        link.write(link.begin(post), post.body, end=True)
        until_offered()
    yield


@contextlib.contextmanager
def cancel(lab, host, post, until_offered):
    with Connection(lab, host, **VIA_PROXY) as link:
        link.write(stream := link.begin(post), post.body, end=True)
        until_offered()
        link.reset(stream, ErrorCodes.CANCEL)
        yield


@contextlib.contextmanager
def hang_up_http1(lab, host, post, until_offered):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", 8080)) as link:
        headers = {name: value for name, value in post.headers.items() if name[0] != ":"}
        link.request("POST", "/v1/messages", post.body, headers | {"host": host.idmx_host})
        until_offered()
    yield


@pytest.mark.parametrize("lines", [1, 3000], ids=["small", "large"])
@pytest.mark.parametrize("leave", [hang_up, cancel, hang_up_http1])
def test_only_its_retry_is_delivered(lab, host, sender, leave, lines):
    text = (b"x" * 998 + b"\r\n") * lines
    post = sender.post(host, text=text, headers={"x-forwarded-for": OUTSIDE})
    offers = len(host.log_lines("reject_warning"))

    def until_offered():
        wait_for(lambda: len(host.log_lines("reject_warning")) > offers, "RCPT")

    with leave(lab, host, post, until_offered):
        host.wait_for_log(post.headers["idempotency-key"], "503 sender_gone")
    host.drain()
    assert not host.mail(post.tag)
    assert sender.send(host, post, **VIA_PROXY).results == ["accepted"]
    assert len(host.wait_for_mail(post.tag)) == 1

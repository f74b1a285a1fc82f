"""postfix-examples/behind-proxy, with real nginx."""

import http.client
import json
import ssl
import tomllib
from pathlib import Path

import pytest

from tests.lab import OUTSIDE
from tests.lab.client import Connection
from tests.lab.opendkim import listens
from tests.lab.process import Process

EXAMPLE = Path(__file__).parents[3] / "postfix-examples" / "behind-proxy"
CLAIMED = {"x-forwarded-for": "203.0.113.1"}


@pytest.fixture(scope="module")
def host(lab):
    host = lab.host("example.org", start=False)

    def example(name):
        text = (EXAMPLE / name).read_text()
        for file, ours in zip(("fullchain", "privkey"), host.certificate, strict=True):
            text = text.replace(f"/etc/postfix-idmx/tls/{file}.pem", str(ours))
        return text

    host.configure(**tomllib.loads(example("config.toml")))
    host.start()
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{kind}_temp_path {host.directory}/nginx;" for kind in kinds)
    (main := host.directory / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {host.directory}/nginx.pid; events {{}}\n"
        f"http {{ access_log off; {paths}\n{example('nginx.conf')} }}"
    )
    nginx = Process(["nginx", "-e", "stderr", "-c", main], host.directory / "nginx.output")
    lab.on_exit(nginx.stop)
    nginx.launch()
    nginx.wait_until(lambda: listens(host.address, 443))
    return host


def client_of(host, post):
    return host.wait_for_mail(post.tag)[0].fields("Received")[0]


def test_a_large_message_arrives_with_the_real_client_address(lab, host, sender):
    post = sender.post(host, text=(b"x" * 998 + b"\r\n") * 26_200, headers=CLAIMED)
    assert sender.send(host, post).results == ["accepted"]
    assert f"[{OUTSIDE}]" in client_of(host, post)
    with Connection(lab, host) as link:
        assert link.request("GET", "/v1/capabilities").json["versions"] == ["v1"]


def test_a_refusal_in_mid_upload_passes_the_proxy(lab, host, sender):
    stale = sender.post(host, text=bytes(8 * 2**20), age=999)
    for _ in range(20):
        assert sender.send(host, stale).refusal == (401, "invalid_signature")


def test_only_the_proxy_is_believed(host, sender):
    post = sender.post(host, headers=CLAIMED)
    assert sender.send(host, post, address="127.0.0.1", port=8443).results == ["accepted"]
    assert f"[{OUTSIDE}]" in client_of(host, post)


def test_only_the_proxy_may_speak_http1(lab, host, sender):
    def send(post, source, port=8443):
        context = ssl.create_default_context(cafile=lab.ca.certificate)
        context.check_hostname = False
        options = {"source_address": (source, 0), "context": context}
        link = http.client.HTTPSConnection("127.0.0.1", port, **options)
        headers = {name: value for name, value in post.headers.items() if name[0] != ":"}
        link.request("POST", "/v1/messages", post.body, headers | {"host": host.idmx_host})
        with link.getresponse() as response:
            return response.status, response.read()

    post = sender.post(host, headers={"x-forwarded-for": "203.0.113.1, 203.0.113.2"})
    assert send(post, OUTSIDE, port=443)[0] == 505
    assert json.loads(send(post, OUTSIDE)[1])["code"] == "http2_required"
    assert send(post, "127.0.0.1")[0] == 200
    assert "[203.0.113.2]" in client_of(host, post)

"""postfix-examples/behind-proxy, with real nginx and HAProxy; and whom the bridge believes."""

import contextlib
import http.client
import json
import ssl
import stat
import tomllib
from pathlib import Path

import pytest

from tests.lab import OUTSIDE
from tests.lab.client import Connection
from tests.lab.opendkim import listens
from tests.lab.process import Process

EXAMPLE = Path(__file__).parents[3] / "postfix-examples" / "behind-proxy"
CLAIMED = {"x-forwarded-for": "203.0.113.1"}
LOOPBACK, UNIX = "127.0.0.1:8080", "unix:/run/postfix-idmx-bridge/http"
DIRECT = {"address": "127.0.0.1", "port": 8080, "tls": False}


@pytest.fixture(scope="module")
def host(lab):
    host = lab.host("example.org", start=False)
    host.configure(**tomllib.loads(example(host, "config.toml")))
    host.start()
    return host


def example(host, name, listen=LOOPBACK):
    text = (EXAMPLE / name).read_text().replace(LOOPBACK, listen)
    text = text.replace("/run/postfix-idmx-bridge", str(host.directory))
    for file, ours in zip(("fullchain", "privkey"), host.certificate, strict=True):
        text = text.replace(f"/etc/postfix-idmx/tls/{file}.pem", str(ours))
    return text.replace("/etc/haproxy/idmx.pem", f"{host.directory}/idmx.pem")


def restart(host, listen=LOOPBACK, **changes):
    inbound = tomllib.loads(example(host, "config.toml", listen))["inbound"] | changes
    if inbound != host.config["inbound"]:
        host.bridge.stop()
        host.config["inbound"] = inbound
        host.configure()
        host.bridge.start()


def nginx(host, listen):
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{kind}_temp_path {host.directory}/nginx;" for kind in kinds)
    (main := host.directory / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {host.directory}/nginx.pid; events {{}}\n"
        f"http {{ access_log off; {paths}\n{example(host, 'nginx.conf', listen)} }}"
    )
    return ["nginx", "-e", "stderr", "-c", main]


def haproxy(host, listen):
    (host.directory / "idmx.pem").write_text("".join(map(Path.read_text, host.certificate)))
    (main := host.directory / "haproxy.cfg").write_text(
        "global\n maxconn 100\n" + example(host, "haproxy.cfg", listen)
    )
    return ["haproxy", "-db", "-f", main]


@contextlib.contextmanager
def running(host, command):
    proxy = Process(command, host.directory / "proxy.output")
    proxy.launch()
    try:
        proxy.wait_until(lambda: listens(host.address, 443))
        yield
    finally:
        proxy.stop()


def client_of(host, post):
    return host.wait_for_mail(post.tag)[0].fields("Received")[0]


def send_http1(lab, host, post, source, port):
    context = ssl.create_default_context(cafile=lab.ca.certificate)
    context.check_hostname = False
    options = {"source_address": (source, 0), "context": context}
    with contextlib.closing(http.client.HTTPSConnection("127.0.0.1", port, **options)) as link:
        headers = {name: value for name, value in post.headers.items() if name[0] != ":"}
        link.request("POST", "/v1/messages", post.body, headers | {"host": host.idmx_host})
        response = link.getresponse()
        return response.status, response.read()


@pytest.mark.parametrize(
    ("program", "listen"), [(nginx, LOOPBACK), (haproxy, LOOPBACK), (nginx, UNIX)]
)
def test_a_proxy_passes_large_mail_refusals_and_the_clients_address(
    lab, host, sender, program, listen
):
    restart(host, listen)
    with running(host, program(host, listen)):
        post = sender.post(host, text=(b"x" * 998 + b"\r\n") * 26_200, headers=CLAIMED)
        assert sender.send(host, post).results == ["accepted"]
        assert f"[{OUTSIDE}]" in client_of(host, post)
        with Connection(lab, host) as link:
            assert link.request("GET", "/v1/capabilities").json["versions"] == ["v1"]
        stale = sender.post(host, text=bytes(8 * 2**20), age=999)
        for _ in range(10):
            assert sender.send(host, stale).refusal == (401, "invalid_signature")
        assert send_http1(lab, host, sender.post(host), OUTSIDE, 443)[0] == 505


def test_the_socket_is_closed_to_other_users_and_outlasts_a_crash(host):
    restart(host, UNIX)
    host.bridge.kill()
    host.bridge.start()
    assert stat.S_IMODE((host.directory / "http").stat().st_mode) == 0o660
    said = host.cli("doctor", check=False).stdout
    assert "the bridge listens on" in said and "the certificate is the proxy's" in said


def test_the_plain_port_serves_only_a_proxy_that_names_the_client(host, sender):
    restart(host)
    named, unnamed = sender.post(host, headers=CLAIMED), sender.post(host)
    for post, source, cause in (
        (named, "127.0.0.2", "not in inbound.trusted_proxies"),
        (unnamed, "127.0.0.1", "no address in X-Forwarded-For"),
    ):
        assert sender.send(host, post, source=source, **DIRECT).refusal == (503, "proxy_required")
        host.wait_for_log("warning", cause)
    assert sender.send(host, named, source="127.0.0.1", **DIRECT).results == ["accepted"]


def test_over_tls_only_the_proxy_is_believed_and_may_speak_http1(lab, host, sender):
    certificate, key = map(str, host.certificate)
    restart(host, tls=True, certificate=certificate, private_key=key)
    post = sender.post(host, headers=CLAIMED)
    assert sender.send(host, post, address="127.0.0.1", port=8080).results == ["accepted"]
    assert f"[{OUTSIDE}]" in client_of(host, post)
    post = sender.post(host, headers={"x-forwarded-for": "203.0.113.1, 203.0.113.2"})
    assert json.loads(send_http1(lab, host, post, OUTSIDE, 8080)[1])["code"] == "http2_required"
    assert send_http1(lab, host, post, "127.0.0.1", 8080)[0] == 200
    assert "[203.0.113.2]" in client_of(host, post)

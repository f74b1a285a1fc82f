"""Certificates, start-up, reload, shutdown, logs and metrics."""

import re
import signal
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import PrivateFormat

from idmx_milter.inbound.http.certificate import load_pair
from idmx_milter.runtime.errors import OperatorError
from tests.lab import wait_for
from tests.lab.client import Connection
from tests.lab.opendkim import listens


@pytest.fixture(scope="module")
def host(lab):
    return lab.host("b.test", receives=True, config={"metrics": {"listen": "127.0.0.1:9464"}})


@pytest.fixture(scope="module")
def spare(lab):
    """Wired, with nothing running."""
    host = lab.host("spare.test", receives=True, start=False)
    host.cli("setup")
    return host


def served(lab, host):
    with Connection(lab, host) as link:
        return x509.load_der_x509_certificate(link.socket.getpeercert(binary_form=True))


def renew(lab, host, **options):
    certificate, _ = lab.ca.issue(host.directory / "tls", host.idmx_host, **options)
    return x509.load_pem_x509_certificate(certificate.read_bytes())


def test_a_renewal_drops_no_request(lab, host, sender):
    post, done = sender.post(host, text=b"line\r\n" * 200_000), threading.Event()

    def keep_connecting():
        while not done.wait(0.01):
            with Connection(lab, host) as link:
                assert link.request("GET", "/v1/capabilities").status == 200

    with Connection(lab, host) as link, ThreadPoolExecutor() as threads:
        others = threads.submit(keep_connecting)
        try:
            link.write(stream := link.begin(post), post.body[:500_000])
            new = renew(lab, host)
            wait_for(lambda: served(lab, host) == new, "the new certificate")
            assert all(served(lab, host) == new for _ in range(10))
            link.wait_for_goaway()
            link.write(stream, post.body[500_000:], end=True)
            assert link.response(stream).results == ["accepted"]
        finally:
            done.set()
        others.result()
    assert len(host.wait_for_mail(post.tag)) == 1


def test_a_mismatched_pair_keeps_the_old_one_until_it_is_whole(lab, host):
    old = served(lab, host)
    certificate, key = lab.ca.issue(host.directory / "next", host.idmx_host)
    certificate.replace(host.certificate[0])
    host.wait_for_log("warning: certificate: keeping the old one", "is not the key of")
    assert served(lab, host) == old
    assert not host.configure()
    key.replace(host.certificate[1])
    wait_for(lambda: served(lab, host) != old, "the new certificate")


@pytest.mark.parametrize(
    ("make_key", "key_format"),
    [
        (lambda: rsa.generate_private_key(65537, 2048), PrivateFormat.TraditionalOpenSSL),
        (lambda: ec.generate_private_key(ec.SECP384R1()), PrivateFormat.TraditionalOpenSSL),
        (ed25519.Ed25519PrivateKey.generate, PrivateFormat.PKCS8),
    ],
    ids=["PKCS#1", "SEC1", "PKCS#8"],
)
def test_each_key_format_serves(lab, spare, make_key, key_format):
    new = renew(lab, spare, key=make_key(), key_format=key_format)
    spare.bridge.start()
    assert served(lab, spare) == new
    assert spare.bridge.stop() == 0


def test_a_pair_that_cannot_serve_is_explained(lab, tmp_path):
    certificate, key = lab.ca.issue(tmp_path / "good", "idmx.b.test")
    odd = lab.ca.issue(tmp_path / "odd", "x.test", key=ec.generate_private_key(ec.SECP256K1()))
    for pair, words in (
        ((key, key), "not a certificate"),
        ((certificate, certificate), "not a private key"),
        ((certificate, tmp_path / "none"), "No such file"),
        (odd, "use RSA"),
    ):
        with pytest.raises(OperatorError, match=words):
            load_pair(*pair)


def refusal_to_start(host):
    done = host.cli("bridge", check=False)
    assert done.returncode == 1
    return done.stderr


def test_a_second_bridge_does_not_start(host, spare):
    assert "another 'postfix-idmx bridge' is running" in refusal_to_start(host)
    spare.configure(inbound={"listen": f"{host.address}:443"})
    assert "Address already in use" in refusal_to_start(spare)


def test_the_bridge_does_not_start_where_it_would_do_harm(spare):
    spare.configure(inbound={"inject": "sendmail"})
    spare.postconf(non_smtpd_milters="inet:localhost:8891")
    assert "non_smtpd_milters (inet:localhost:8891)" in refusal_to_start(spare)
    spare.postconf(message_size_limit="10240000")
    assert "message_size_limit is 10240000" in refusal_to_start(spare)
    spare.postconf("-MX", "idmx-in/unix")
    assert "no service idmx-in" in refusal_to_start(spare)


def test_reload_applies_what_it_can(host, sender):
    post = sender.post(host, ["bob@new.test"])
    assert sender.send(host, post).status == 403
    assert host.configure(inbound={"domains": ["b.test", "new.test"]})
    assert sender.send(host, post).status == 200
    assert not host.configure(inbound={"store": "redis://127.0.0.1/0"})
    assert host.configure(inbound={"store": None})


def test_the_advertised_size_follows_main_cf(lab, host):
    host.postconf(message_size_limit=40 * 2**20)
    with Connection(lab, host) as link:
        wait_for(lambda: link.request("GET", "/v1/capabilities").json["max_message_size"] > 4e7)


def test_one_grep_finds_each_recipient(host, sender):
    post = sender.post(host, ["bob", "nobody"], text=b"private words\r\n")
    request_id = sender.send(host, post).headers["x-request-id"]
    line = host.wait_for_log("postfix-idmx/bridge", request_id, "to=<bob@b.test>")
    queue_id = re.search(r"\]: (\w+): to=<.*, relay=idmx-in, .*dsn=2.0.0, status=accepted", line)[1]
    host.wait_for_log(f"{queue_id}: to=<nobody@b.test>", request_id, "dsn=5.1.1, status=rejected")
    host.wait_for_log("postfix/virtual", f"{queue_id}: to=<bob@b.test>", "status=sent")
    assert "private words" not in host.log()


def test_metrics_count_and_name_no_sender(host, sender):
    def scrape():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        text = opener.open("http://127.0.0.1:9466/metrics").read().decode()
        return {name: float(n) for name, n in re.findall(r"(?m)^idmx_bridge_(\S+) (\S+)$", text)}

    before = scrape()
    sender.deliver(host, ["bob", "carol", "nobody"])
    sender.send(host, sender.post(host, age=999))
    after = scrape()
    assert after.keys() == before.keys()
    assert {n: after[n] - before[n] for n in after if "_total" in n and after[n] != before[n]} == {
        'requests_total{result="processed"}': 1,
        'requests_total{result="invalid_signature"}': 1,
        'recipients_total{status="accepted"}': 2,
        'recipients_total{status="rejected"}': 1,
    }
    assert after["store_up"] == 1 and after["requests_in_flight"] == 0


def test_shutdown_finishes_uploads_and_does_not_wait_for_idle_clients(lab, host, sender):
    post = sender.post(host)
    with Connection(lab, host) as link, Connection(lab, host) as idle:
        idle.request("GET", "/v1/capabilities")
        link.write(stream := link.begin(post), post.body[:100])
        link.request("GET", "/v1/capabilities")
        host.bridge.signal(signal.SIGTERM)
        link.wait_for_goaway()
        wait_for(lambda: not listens(host.address, 443), "the port to close")
        link.write(stream, post.body[100:], end=True)
        assert link.response(stream).results == ["accepted"]
        assert host.bridge.popen.wait(20) == 0
    assert len(host.wait_for_mail(post.tag)) == 1
    assert "Traceback" not in host.bridge.output()


def test_a_session_in_steady_use_ends_so_that_a_reload_takes_effect(lab, sender):
    host = lab.host("steady.test", receives=True, start=False)
    table = host.table("who", "", "regexp")
    host.postconf(smtpd_sender_restrictions=f"check_sender_access {table}")
    host.start()
    with Connection(lab, host) as link:

        def refused():
            time.sleep(0.1)
            return link.send(sender.post(host)).results != ["accepted"]

        assert not any(refused() for _ in range(4))
        host.table("who", "/^/ REJECT\n", "regexp")
        host.begin_reload()
        wait_for(refused, "the new rule to apply")

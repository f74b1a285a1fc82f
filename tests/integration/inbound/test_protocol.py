"""What the bridge takes and refuses, by the draft's rules for a receiver."""

import hashlib
import socket
import ssl

import pytest

from tests.lab import compose, new_tag, wait_for
from tests.lab.client import COVERED, Connection, Post, Sender, b64, multipart

ENVELOPE = {"from": "alice@a.test", "to": ["bob@b.test"]}
MESSAGE = compose("alice@a.test", "never-delivered")
BODY = multipart(ENVELOPE, MESSAGE)


@pytest.fixture(scope="module")
def host(lab):
    inbound = {
        "hostnames": ["idmx.b.test", "idmx.c.test:8443"],
        "domains": ["b.test", "c.test"],
        "abuse_contact": "abuse@b.test",
    }
    host = lab.host("b.test", receives=True, catch_all=True, config={"inbound": inbound})
    yield host
    host.drain()
    assert not host.mail("never-delivered")
    assert "Traceback" not in host.bridge.output()


@pytest.fixture
def link(lab, host):
    with Connection(lab, host) as link:
        yield link


def check_problem(host, response, status, identifier, code):
    document = response.json
    assert response.refusal == (status, code), document
    assert response.headers["content-type"] == "application/problem+json"
    assert document["type"] == f"https://idmx-project.org/problems/{identifier}"
    assert document["status"] == status
    assert document["title"] and document["detail"] and document["instance"]
    assert ("retry-after" in response.headers) == (status in (429, 503))
    host.wait_for_log(f"request_id={document['request_id']}", f"{status} {code}")


def test_capabilities(link):
    response = link.request("GET", "/v1/capabilities")
    assert response.headers["content-type"] == "application/json"
    assert response.headers["cache-control"] == "max-age=3600"
    assert response.json == {
        "versions": ["v1"],
        "max_message_size": 27 * 2**20 - 2**18,
        "max_recipients": 100,
        "discovery_pin_max_age": 604_800,
        "abuse_contact": "mailto:abuse@b.test",
    }
    assert link.request("HEAD", "/v1/capabilities").status == 200


def test_older_tls_and_http_are_refused(lab, host):
    def connect(newest, protocol):
        context = ssl.create_default_context(cafile=lab.ca.certificate)
        context.maximum_version = newest
        context.set_alpn_protocols([protocol])
        plain = socket.create_connection((host.address, 443))
        return context.wrap_socket(plain, server_hostname=host.idmx_host)

    connect(ssl.TLSVersion.TLSv1_3, "h2").close()
    with pytest.raises(OSError):
        connect(ssl.TLSVersion.TLSv1_2, "h2")
    with connect(ssl.TLSVersion.TLSv1_3, "http/1.1") as link:
        assert link.selected_alpn_protocol() is None
        link.sendall(b"GET /v1/capabilities HTTP/1.1\r\nHost: idmx.b.test\r\n\r\n")
        assert b"HTTP/1" not in link.makefile("rb").read()


@pytest.mark.parametrize(
    ("method", "path", "status", "identifier", "code"),
    [
        ("GET", "/", 404, "invalid_request", "unknown_path"),
        ("POST", "/v1/%6dessages", 404, "invalid_request", "unknown_path"),
        ("GET", "/v1/messages", 405, "invalid_request", "method_not_allowed"),
        ("DELETE", "/v1/capabilities", 405, "invalid_request", "method_not_allowed"),
        ("GET", "/v2/capabilities", 404, "unsupported_version", "unsupported_version"),
        ("POST", "/v10/anything", 404, "unsupported_version", "unsupported_version"),
    ],
)
def test_other_targets_get_a_problem(host, link, method, path, status, identifier, code):
    response = link.request(method, path)
    check_problem(host, response, status, identifier, code)
    assert ("allow" in response.headers) == (status == 405)
    assert response.json.get("versions") == (["v1"] if code == "unsupported_version" else None)


def test_all_that_the_draft_allows_is_taken(host, sender, link):
    tag = new_tag()
    body = (
        b"preamble\r\n--a b:c \t\r\nX-Extra: 1\r\ncontent-TYPE: Application/JSON; charset=utf-8\r\n"
        b'\r\n{"later": [{}], "to": ["Bob@C.Test"], "from": "alice@A.test"}\r\n'
        b"--a b:c\r\nContent-Type: message/rfc822\r\nContent-ID: <x>\r\n\r\n"
        + compose("alice@a.test", tag)
        + b"\r\n--a b:c--\r\nepilogue"
    )
    digests = (f"sha-{n}=:{b64(hashlib.new(f'sha{n}', body).digest())}:" for n in (512, 256))
    headers = {
        ":authority": "idmx.c.test:8443",
        "content-type": 'Multipart/Mixed; charset=x; BOUNDARY="a b:c"',
        "content-digest": ", ".join(digests),
        "user-agent": "another implementation",
    }
    covered = (*COVERED, "user-agent", "@scheme")
    post = sender.sign(host, body, headers, covered, 200, "sig1", ';expires=1;nonce="n"')
    post.headers["signature-input"] += ', cdn=("@method");created=1;tag="other"'
    post.headers["signature"] += ", cdn=:AAAA:"
    assert link.send(post).json == {"results": [{"recipient": "Bob@C.Test", "status": "accepted"}]}
    [mail] = host.wait_for_mail(tag)
    assert mail.body == b"Hello.\n"
    assert mail.fields("Authentication-Results")[0].startswith("idmx.c.test; idmx=pass")


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"age": 400}, "invalid_signature"),
        ({"age": -400}, "invalid_signature"),
        ({"covered": COVERED[:-1]}, "invalid_signature"),
        ({"headers": {":authority": "idmx.far.test"}}, "unknown_authority"),
        ({"headers": {":authority": "idmx.c.test"}}, "unknown_authority"),
        ({"headers": {"content-digest": f"sha-256=:{b64(bytes(32))}:"}}, "digest_mismatch"),
    ],
)
def test_a_faulty_signature_is_refused(host, sender, link, options, code):
    response = link.send(sender.sign(host, BODY, **options))
    check_problem(host, response, 401, "invalid_signature", code)


@pytest.mark.parametrize("change", [{"idempotency-key": "x"}, {"signature-input": ""}])
def test_a_request_changed_after_signing_is_refused(host, sender, link, change):
    response = link.send(Post(sender.sign(host, BODY).headers | change, BODY))
    check_problem(host, response, 401, "invalid_signature", "invalid_signature")


def test_a_wrong_digest_outranks_a_malformed_body(host, sender, link):
    post = Post(sender.sign(host, BODY).headers, BODY.replace(b"json", b"nosj"))
    assert link.send(post).refusal == (401, "digest_mismatch")


@pytest.mark.parametrize("address", ["alice@bank.test", "alice@sub.a.test"])
def test_a_domain_signs_only_for_itself(host, sender, link, address):
    response = link.send(sender.post(host, sender=address, message=MESSAGE))
    check_problem(host, response, 401, "invalid_signature", "sender_mismatch")


def test_mail_for_another_domain_is_refused(host, sender, link):
    response = link.send(sender.post(host, ["bob@far.test"], message=MESSAGE))
    check_problem(host, response, 403, "policy_rejected", "domain_not_served")


MALFORMED = {
    "no key": (BODY, {"idempotency-key": None}, "invalid_header"),
    "long key": (BODY, {"idempotency-key": "k" * 129}, "invalid_header"),
    "odd key": (BODY, {"idempotency-key": "a;b"}, "invalid_header"),
    "no length": (BODY, {"content-length": None}, "invalid_header"),
    "not multipart": (BODY, {"content-type": "text/plain"}, "invalid_header"),
    "empty": (b"", {}, "invalid_body"),
    "unclosed": (BODY[:-6], {}, "invalid_body"),
    "three parts": (BODY[:-4] + b"\r\n\r\nmore\r\n--lab-boundary--", {}, "invalid_body"),
    "huge envelope": (multipart(ENVELOPE | {"x": "y" * 2**18}, MESSAGE), {}, "invalid_body"),
    "deep envelope": (multipart(b"[" * 100_000, MESSAGE), {}, "invalid_envelope"),
    "101 recipients": (
        multipart(ENVELOPE | {"to": [f"u{n}@b.test" for n in range(101)]}, MESSAGE),
        {},
        "invalid_envelope",
    ),
}


@pytest.mark.parametrize(("body", "headers", "code"), MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_request_is_refused(host, sender, link, body, headers, code):
    response = link.send(sender.sign(host, body, headers))
    check_problem(host, response, 400, "invalid_request", code)


def test_every_fault_of_an_envelope_is_listed(host, sender, link):
    to = ["bob@b.test", "a\r\nb@b.test", "bob@b.test", "x@c.test", "\ud800@b.test"]
    response = link.send(sender.sign(host, multipart({"from": 1, "to": to}, MESSAGE)))
    pointers = [error["pointer"] for error in response.json["errors"]]
    assert pointers == ["/from", "/to/1", "/to/2", "/to/3", "/to/4"]


def test_a_key_is_found_behind_a_cname_in_pieces_beside_other_text(lab, host):
    signer = Sender(lab, "hosted.test", "2026.mail", publish=False)
    pieces = f'"{signer.record[:30]}" "{signer.record[30:]}"'
    lab.dns.set("key.provider.test", "TXT", pieces, '"v=spf1 -all"', publish=False)
    lab.dns.set(signer.key_name, "CNAME", "key.provider.test.")
    _, tag = signer.deliver(host)
    [results] = host.wait_for_mail(tag)[0].fields("Authentication-Results")
    assert results.endswith("header.d=hosted.test header.s=2026.mail")


def test_a_key_counts_from_its_publication_to_its_revocation(lab, host, link):
    signer = Sender(lab, "fickle.test", publish=False)
    check_problem(host, link.send(signer.post(host)), 401, "invalid_signature", "key_unusable")
    lab.dns.set(signer.key_name, "TXT", f'"{signer.record}"', ttl=1)
    wait_for(lambda: link.send(signer.post(host)).status == 200)
    lab.dns.set(signer.key_name, "TXT", '"v=IDMX1; k=ed25519; p="')
    wait_for(lambda: "revoked" in link.send(signer.post(host)).json.get("detail", ""))


def test_a_dns_failure_is_temporary(lab, host, link):
    post = Sender(lab, "servfail.test", publish=False).post(host, message=MESSAGE)
    check_problem(host, link.send(post), 503, "temporary_failure", "key_lookup_failed")

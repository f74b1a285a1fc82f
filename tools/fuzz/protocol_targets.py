import base64
import json
import re
import string

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from idmx_milter.protocol.body import BodyError, BodyParser, Framing, boundary_of
from idmx_milter.protocol.capabilities import MAX_CACHE_AGE, Capabilities, cache_lifetime
from idmx_milter.protocol.components import RequestHead
from idmx_milter.protocol.domain import spellings, typed_domain
from idmx_milter.protocol.envelope import Envelope, EnvelopeError
from idmx_milter.protocol.key_id import KeyId
from idmx_milter.protocol.key_record import KeyRecordError, format_record, select_key
from idmx_milter.protocol.mailbox import Mailbox, unquote
from idmx_milter.protocol.outcome import Kind, read_answer
from idmx_milter.protocol.response import LONGEST_WAIT, Response
from idmx_milter.protocol.results import parse_results
from idmx_milter.protocol.signature import Content, SignatureError, Signer, read_claim
from tools.fuzz.harness import one_line, pieces, target

NOW = 1_800_000_000
KEY = Ed25519PrivateKey.from_private_bytes(bytes(32))
SIGNED = Signer(KeyId("s1", "a.example"), KEY).sign(
    "b.example", Content("multipart/mixed; boundary=B", 4, bytes(32), "k"), NOW
)
FRAMING = Framing("B", b"{}")


def _read_body(chunks):
    parser = BodyParser("B")
    try:
        message = b"".join(map(parser.feed, chunks)) + parser.close()
    except BodyError as error:
        assert one_line(str(error))
        return None
    return parser.envelope, message


@target(
    FRAMING.head + b"Subject: a\r\n\r\n--Bx\r\n" + FRAMING.tail,
    b"x\r\n" + FRAMING.head.replace(b"B\r\n", b"B \r\nX: y\r\n") + FRAMING.tail + b"x",
)
def body(data):
    """Cuts change nothing, parts come from the input, and any message can be carried."""
    parts = _read_body([data])
    assert parts == _read_body(pieces(data))
    if parts:
        assert all(part + b"\r\n--B" in data for part in parts)
    if not re.search(rb"\r\n--B(--)?[ \t]*\r\n", b"\r\n" + data + b"\r\n"):
        assert _read_body(pieces(FRAMING.head + data + FRAMING.tail)) == (b"{}", data)


@target(b"multipart/mixed; boundary=B", rb'Multipart/Mixed;a="\"";boundary="a\ b";')
def content_type(data):
    """An accepted boundary frames a body, and means the same in quotes."""
    try:
        boundary = boundary_of(data.decode("latin-1"))
    except BodyError:
        return
    assert one_line(boundary) and 1 <= len(boundary) <= 70
    assert boundary_of(f'multipart/mixed; boundary="{boundary}"') == boundary
    framing, parser = Framing(boundary, b"{}"), BodyParser(boundary)
    assert parser.feed(framing.head + b"x" + framing.tail) + parser.close() == b"x"


def _is_dot_string(text):
    """Written apart from the product's expressions, to check them."""
    atext = string.ascii_letters + string.digits + "!#$%&'*+-/=?^_`{|}~"
    return all(atom and all(c in atext or c > "\x9f" for c in atom) for atom in text.split("."))


@target(
    b"a.b+c@b.example", rb'"a\"@\ b"@B.example', "jü@ätsch.example.".encode(), b"a@xn--tsch-koa.x"
)
def mailbox(data):
    """What is accepted is minimal, keeps its meaning, and cannot break an SMTP command."""
    text = data.decode(errors="surrogateescape")
    local = text.rpartition("@")[0]
    try:
        found = Mailbox.from_smtp(text)
    except ValueError as error:
        assert one_line(str(error))
        return
    assert Mailbox.parse(str(found)) == found
    assert unquote(found.local) == unquote(local)
    assert found.local.startswith('"') != _is_dot_string(unquote(local))
    assert len(found.local.encode()) <= 64
    assert not re.search("[\0-\x1f\x7f-\x9f]", str(found) + found.written)
    assert {typed_domain(name) for name in spellings(found.domain)} == {found.domain}


@target(
    b'{"from":"a@a.example","to":["b@b.example","\\"c d\\"@B.example"]}',
    b'{"x":[[{"y":1.5e3}]],"from":null,"to":["\\u00fc@b.example"]}',
)
def envelope(data):
    """An accepted envelope says what the JSON says, for one domain, and round-trips."""
    try:
        found = Envelope.parse(data, 3)
    except EnvelopeError as error:
        assert all(one_line(fault.pointer + fault.detail) for fault in error.faults)
        return
    document = json.loads(data)
    assert [to.written for to in found.recipients] == document["to"]
    assert (found.sender and found.sender.written) == document["from"]
    assert len(set(found.recipients)) == len(document["to"]) <= 3
    assert {to.domain for to in found.recipients} == {found.domain}
    assert Envelope.parse(found.encode(), 3) == found


def _claim(data):
    fields = {}
    for line in data.decode("latin-1").split("\n"):
        name, _, value = line.partition(":")
        fields.setdefault(name, []).append(value)
    return read_claim(RequestHead("POST", "b.example", "/v1/messages", fields, "a=b"), NOW), fields


_FIELDS = "\n".join(f"{name}:{value}" for name, value in SIGNED.items()).encode()
_MORE = b'"@query-param";name="a" "x";sf "x";key="a" "x";bs "@path"'


@target(_FIELDS, _FIELDS.replace(b'"@path"', _MORE) + b';d=@1;e=%"%c3%bc"\nx:a=(1.5 ?0), b')
def signature(data):
    """Only the request that was signed verifies; any other gets SignatureError."""
    try:
        claim, fields = _claim(data)
        claim.check_key(KEY.public_key())
    except SignatureError as error:
        assert one_line(str(error))
        return
    assert (claim.key_id, claim.sha256) == (KeyId("s1", "a.example"), bytes(32))
    for name in ("content-digest", "content-type", "content-length", "idempotency-key"):
        assert [value.strip(" \t") for value in fields[name]] == [SIGNED[name]]


@target(format_record(KEY.public_key()).encode() + b"; n=x;\0v=spf1", b"v=IDMX1; k=ed25519; p=")
def key_record(data):
    """A key is the p= of one record, whatever the order of the records."""
    records = data.split(b"\0")
    try:
        key = select_key(records)
    except KeyRecordError:
        return
    assert select_key(reversed(records)) == key
    (record,) = [
        r
        for r in records
        if r.split(b";")[0].partition(b"=")[2].strip() == b"IDMX1"
        and r.partition(b"=")[0].strip() == b"v"
    ]
    (written,) = re.findall(rb";p=([^;]*)", b"".join(record.split()))
    assert base64.b64decode(written) == key.public_bytes_raw()


BOB = Mailbox.parse("bob@b.example")
_PROBLEM = (
    b'{"type":"https://idmx-project.org/problems/rate_limited","detail":"d","request_id":"r"}'
)


@target(
    b'\n\n{"results":[{"recipient":"bob@b.example","status":"accepted"}]}',
    b'\n\n{"results":[{"recipient":"bob@B.example","status":"deferred","retry_after":9,"problem":'
    + _PROBLEM
    + b"}]}",
    b"Thu, 31 Dec 2026 12:02:00 GMT\nThursday, 31-Dec-26 12:00:00 +0100\n" + _PROBLEM,
)
def answer(data):
    """Nobody is delivered without an `accepted`, and every outcome fits in a reply."""
    retry_after, date, content = [*data.split(b"\n", 2), b"", b""][:3]
    fields = {"retry-after": retry_after.decode("latin-1"), "date": date.decode("latin-1")}
    for status in (200, 429, 503):
        outcome = read_answer(Response(status, fields, content), [BOB], "b.example", NOW)[BOB]
        assert one_line(outcome.text) and 0 <= outcome.retry_after <= LONGEST_WAIT
        if outcome.kind is Kind.ACCEPTED:
            entries = [entry for entry in json.loads(content)["results"] if type(entry) is dict]
            accepted = [
                entry.get("recipient") for entry in entries if entry.get("status") == "accepted"
            ]
            assert status == 200 and any("bob" in str(to).replace("\\", "") for to in accepted)
        assert outcome.kind is not Kind.NOT_IDMX
        if outcome.kind is Kind.UNREACHABLE:  # which leads to SMTP
            assert status == 503 or (status == 200 and not _is_result_list(content))


def _is_result_list(content):
    try:
        parse_results(content)
    except ValueError:
        return False
    return True


@target(b'max-age="60", public\n' + Capabilities(1, 2, 3, ("v1", "v2"), "mailto:a@b").encode())
def capabilities(data):
    """What is accepted can be obeyed, stored and read back."""
    cache_control, _, content = data.partition(b"\n")
    assert 0 <= cache_lifetime(cache_control.decode("latin-1")) <= MAX_CACHE_AGE
    try:
        found = Capabilities.parse(content)
    except ValueError as error:
        assert one_line(str(error))
        return
    assert found.max_recipients >= 1 and 0 <= found.discovery_pin_max_age <= 31_557_600
    assert Capabilities.parse(found.encode()) == found

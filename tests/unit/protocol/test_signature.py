import base64
import hashlib
from dataclasses import replace

import http_sf
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

from idmx_milter.protocol.components import Components, RequestHead
from idmx_milter.protocol.digest import format_digest, parse_digest
from idmx_milter.protocol.key_id import KeyId
from idmx_milter.protocol.key_record import KeyRecordError, format_record, select_key
from idmx_milter.protocol.mailbox import Mailbox
from idmx_milter.protocol.signature import Content, SignatureError, Signer, read_claim

NOW = 1_800_000_000
KEY = Ed25519PrivateKey.from_private_bytes(bytes(32))
SHA256 = hashlib.sha256(b"body").digest()
DIGEST = format_digest(SHA256)
PARAMETERS = f';created={NOW};keyid="s1._idmxkey.a.example";alg="ed25519";tag="idmx-v1"'
FIELDS = {
    "content-digest": DIGEST,
    "content-type": "multipart/mixed; boundary=B",
    "content-length": "4",
    "idempotency-key": "k",
}
LINES = {'"@method"': "POST", '"@authority"': "b.example", '"@path"': "/v1/messages"}
LINES |= {f'"{name}"': value for name, value in FIELDS.items()}


def head(fields, authority="b.example"):
    lines = {name: value if isinstance(value, list) else [value] for name, value in fields.items()}
    return RequestHead("POST", authority, "/v1/messages", lines)


def signed(lines=LINES, parameters=PARAMETERS, label="idmx"):
    """Signs as another implementation would, without the product's signer."""
    covered = f"({' '.join(lines)}){parameters}"
    base = "".join(f"{name}: {value}\n" for name, value in lines.items())
    signature = KEY.sign(f'{base}"@signature-params": {covered}'.encode())
    return FIELDS | {
        "signature-input": f"{label}={covered}",
        "signature": f"{label}=:{base64.b64encode(signature).decode()}:",
    }


def verify(request):
    claim = read_claim(request, NOW)
    claim.check_key(KEY.public_key())
    claim.check_body(SHA256)
    return str(claim.key_id)


def test_the_signing_vector_is_reproduced(vector):
    case = vector("signing-basic.json")
    request, expected = case["request"], case["expected"]
    key = Ed25519PrivateKey.from_private_bytes(bytes.fromhex(case["private_key_seed_hex"]))
    body = vector(request["body_file"])
    content = Content(
        request["content_type"],
        len(body),
        hashlib.sha256(body).digest(),
        request["idempotency_key"],
    )
    signer = Signer(KeyId.parse(case["keyid"]), key)
    fields = signer.sign(request["authority"], content, case["created"])
    for name in ("content_digest", "signature_input", "signature"):
        assert fields[name.replace("_", "-")] == expected[name]
    claim = read_claim(head(fields, request["authority"]), case["created"])
    assert claim.base.decode() == expected["signature_base"]
    assert format_record(key.public_key()) == case["key_record_txt"]
    published = select_key([case["key_record_txt"].encode()])
    assert published.public_bytes_raw().hex() == case["public_key_hex"]


def test_the_negative_vectors(vector):
    negative = vector("signing-negative.json")
    basic = vector(negative["base"])

    def verdict(case):
        values = basic["request"] | basic["expected"]
        values |= case.get("request", {}) | case.get("headers", {})
        fields = {name: str(values[name.replace("-", "_")]) for name in signed()}
        try:
            claim = read_claim(head(fields, values["authority"]), case.get("now", basic["created"]))
            claim.check_body(hashlib.sha256(vector(values["body_file"])).digest())
            claim.check_key(select_key([(basic | case)["key_record_txt"].encode()]))
            claim.check_sender(Mailbox.parse("alice@sender.example"))
        except (SignatureError, KeyRecordError):
            return "invalid_signature"
        return "valid"

    found = {case["name"]: verdict(case) for case in negative["cases"]}
    assert found == {case["name"]: case["expected"] for case in negative["cases"]}


@given(st.binary(), st.integers(-300, 300), st.sampled_from(["b.example", "b.example:8443"]))
def test_what_we_sign_verifies(body, skew, authority):
    content = Content("multipart/mixed; boundary=B", len(body), hashlib.sha256(body).digest(), "k")
    fields = Signer(KeyId("a.b", "a.example"), KEY).sign(authority, content, NOW + skew)
    claim = read_claim(head(fields, authority), NOW + 0.9)
    claim.check_key(KEY.public_key())
    assert (claim.sha256, claim.key_id) == (content.sha256, KeyId("a.b", "a.example"))


@given(st.sampled_from(sorted(signed())), st.data())
def test_no_character_of_a_request_can_change(name, data):
    fields = signed()
    value = fields[name]
    # The last base64 digit of a signature has spare bits, and its padding is optional.
    index = data.draw(st.integers(0, len(value) - (5 if name == "signature" else 1)))
    other = data.draw(st.characters(max_codepoint=255).filter(lambda c: c != value[index]))
    with pytest.raises(SignatureError):
        verify(head(fields | {name: value[:index] + other + value[index + 1 :]}))


def beside_another_signature(join):
    ours = signed()
    other = signed({'"@method"': "POST"}, ';alg="rsa-pss-sha512";tag="cdn"', "cdn")
    return ours | {name: join([other[name], ours[name]]) for name in ours if name not in FIELDS}


DIGESTS = f"sha-512=:{base64.b64encode(bytes(64)).decode()}:, {DIGEST}"
ALLOWED = {
    "another label": signed(label="sig1"),
    "another order": signed(dict(reversed(LINES.items()))),
    "reordered parameters": signed(parameters=";".join(["", *PARAMETERS.split(";")[:0:-1]])),
    "expires and nonce": signed(parameters=PARAMETERS + ';expires=1;nonce="n";x=1.5'),
    "more fields": signed(LINES | {'"x"': "a, b", '"y"': ""}) | {"x": [" a", "b\t"], "y": ""},
    "more derived": signed(LINES | {'"@target-uri"': "https://b.example/v1/messages"}),
    "a member": signed(LINES | {'"content-digest";key="sha-256"': DIGEST[len("sha-256=") :]}),
    "several digests": signed(LINES | {'"content-digest"': DIGESTS}) | {"content-digest": DIGESTS},
    "another signature": beside_another_signature(", ".join),
    "another signature on its own line": beside_another_signature(list),
    "loose spacing": signed()
    | {"signature-input": signed()["signature-input"].replace('" "', '"  "').replace(";", "; ")},
}


@pytest.mark.parametrize("fields", ALLOWED.values(), ids=ALLOWED)
def test_what_other_senders_may_write(fields):
    assert verify(head(fields)) == "s1._idmxkey.a.example"


@pytest.mark.parametrize(
    ("good", "bad", "cause"),
    [
        (f"created={NOW}", "created", "integer created"),
        (f"created={NOW}", f'created="{NOW}"', "integer created"),
        (f"created={NOW}", f"created={NOW}.0", "integer created"),
        (f"created={NOW}", f"created={NOW + 301}", "301 seconds"),
        ('"s1._idmxkey.a.example"', "s1._idmxkey.a.example", "string keyid"),
        ("a.example", "A.example", "lower case"),
        ("a.example", "a.example.", "not a domain"),
        ("s1.", ".", "not a selector"),
        ("_idmxkey", "_domainkey", "keyid must be"),
        ('"ed25519"', "ed25519", "alg="),
        (';alg="ed25519"', "", "alg="),
        ('"idmx-v1"', "idmx-v1", "exactly one"),
        ('"idmx-v1"', '%"idmx-v1"', "exactly one"),
    ],
)
def test_a_good_signature_over_bad_parameters_is_refused(good, bad, cause):
    with pytest.raises(SignatureError, match=cause):
        verify(head(signed(parameters=PARAMETERS.replace(good, bad))))


@pytest.mark.parametrize("missing", LINES)
def test_each_component_must_be_covered(missing):
    with pytest.raises(SignatureError, match="must cover " + missing.strip('"')):
        verify(head(signed({name: value for name, value in LINES.items() if name != missing})))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("signature-input", "", "no signature-input field"),
        ("signature-input", "idmx=(", "not a structured dictionary"),
        ("signature-input", "idmx=1" + PARAMETERS, "exactly one"),
        ("signature-input", [signed(label=x)["signature-input"] for x in "ab"], "exactly one"),
        ("signature-input", 'idmx=("@path" "@path")' + PARAMETERS, "covered twice"),
        ("signature-input", "idmx=(path)" + PARAMETERS, "not a string"),
        ("signature", "", "no signature field"),
        ("signature", "other=:AAAA:", "no byte sequence"),
        ("signature", "idmx=:AAAA:", "does not match"),
        ("idempotency-key", "\xff", "ascii"),
    ],
)
def test_malformed_fields_are_refused_with_the_cause(name, value, cause):
    with pytest.raises(SignatureError, match=cause):
        verify(head(signed() | {name: value}))


def test_a_domain_signs_only_for_itself_and_the_null_sender():
    claim = read_claim(head(signed()), NOW)
    claim.check_sender(None)
    claim.check_sender(Mailbox.parse("alice@A.Example"))
    for domain in ("sub.a.example", "example", "aa.example"):
        with pytest.raises(SignatureError, match="cannot sign for"):
            claim.check_sender(Mailbox.parse(f"alice@{domain}"))


REQUEST = replace(
    head({"d": ["a=1,   b=2;x=1", "c=(a   b), e"], "l": '"a" ,  2', "raw": ["\xff", "b "]}),
    query="a=b+c%0A~*&fa%C3%A7=&twice=1&twice=2",
)


def component(identifier):
    return Components(REQUEST).value(*http_sf.parse(identifier.encode(), tltype="item"))


@pytest.mark.parametrize(
    ("identifier", "value"),
    [
        ('"d";sf', "a=1, b=2;x=1, c=(a b), e"),
        ('"d";key="b"', "2;x=1"),
        ('"d";key="c"', "(a b)"),
        ('"d";sf;key="e"', "?1"),
        ('"l";sf', '"a", 2'),
        ('"raw";bs', ":/w==:, :Yg==:"),
        ('"@scheme"', "https"),
        ('"@query"', "?" + REQUEST.query),
        ('"@request-target"', "/v1/messages?" + REQUEST.query),
        ('"@query-param";name="a"', "b%20c%0A%7E*"),
        ('"@query-param";name="fa%C3%A7"', ""),
    ],
)
def test_component_values(identifier, value):
    assert component(identifier) == value


@pytest.mark.parametrize(
    "identifier",
    [
        *('"absent"', '"D"', '"d";key="z"', '"d";key=a', '"d";sf=2', '"d";bs=?0', '"d";bs;sf'),
        *('"d";req', '"d";tr', '"raw";sf', '"@status"', '"@signature-params"', '"@path";sf'),
        *('"@query-param"', '"@query-param";name="twice"', '"@query-param";name="absent"'),
    ],
)
def test_what_is_no_component_of_the_request(identifier):
    with pytest.raises(ValueError):
        component(identifier)


def test_a_field_is_parsed_once_however_many_members_are_covered(monkeypatch):
    keys = [f"k{number}" for number in range(200)]
    fields = signed(LINES | {f'"x";key="{key}"': "?1" for key in keys}) | {"x": ",".join(keys)}
    parsed, parse = [], http_sf.parse
    monkeypatch.setattr(http_sf, "parse", lambda v, **how: parsed.append(v) or parse(v, **how))
    verify(head(fields))
    assert parsed.count(fields["x"].encode()) == 1


@pytest.mark.parametrize("value", [f"md5=1,{DIGEST},md5=2", f"{DIGEST};sha-256;sha-256"])
def test_the_rest_of_a_digest_field_is_ignored(value):
    assert parse_digest(value) == SHA256


@pytest.mark.parametrize(
    "value", ["", "sha-512=:AAAA:", "sha-256=:AAAA:", "sha-256", f"{DIGEST}, {DIGEST}", "\xff"]
)
def test_a_digest_field_needs_exactly_one_sha_256(value):
    with pytest.raises(ValueError, match="Content-Digest"):
        parse_digest(value)

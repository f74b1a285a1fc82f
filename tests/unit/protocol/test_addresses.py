"""Domains, mailboxes and the envelope."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from idmx_milter.protocol.domain import is_within, parents, parse_domain, spellings, typed_domain
from idmx_milter.protocol.envelope import Envelope, EnvelopeError
from idmx_milter.protocol.mailbox import Mailbox, unquote

LONGEST_DOMAIN = ".".join(["a" * 63] * 3 + ["a" * 61])
contents = st.text(st.sampled_from('aB0.@ "\\+-(,ü\u00a0😀'), max_size=12)


def quoted(content):
    return '"' + "".join(f"\\{c}" if c.isascii() else c for c in content) + '"'


mailboxes = contents.map(lambda content: Mailbox.from_smtp(f"{quoted(content)}@b.example"))


@pytest.mark.parametrize("name", ["a", "1.example", "xn--tsch-koa.example", LONGEST_DOMAIN])
def test_domains_are_compared_without_case(name):
    assert parse_domain(name.upper()) == name


@pytest.mark.parametrize(
    "name",
    [
        *("", ".", "a.example.", "a..example", "-a.example", "a-.example", "a_b.example"),
        *("ä.example", "\u212a.example", "192.0.2.1", "[192.0.2.1]", "a.example\n"),
        *("a" * 64 + ".example", LONGEST_DOMAIN + "a"),
    ],
)
def test_only_host_names_in_a_labels_travel(name):
    with pytest.raises(ValueError, match="is not a domain name"):
        parse_domain(name)


def test_domains_as_people_type_them():
    assert typed_domain(" ÄTSCH.Example. ") == "xn--tsch-koa.example"
    assert typed_domain("faß.example") == "xn--fa-hia.example"
    assert spellings("xn--tsch-koa.example") == ["xn--tsch-koa.example", "ätsch.example"]
    assert spellings("xn--a.example") == ["xn--a.example"]
    with pytest.raises(ValueError, match="is not a domain name"):
        typed_domain("\udcff.example")


def test_domains_nest_by_whole_labels():
    assert parents("a.b.c") == ["b.c", "c"]
    assert is_within("b.c", "b.c") and is_within("a.b.c", "b.c")
    assert not is_within("ab.c", "b.c")


def test_the_mailbox_vectors(vector):
    def verdict(address):
        try:
            sent = str(Mailbox.from_smtp(address))
        except ValueError:
            sent = None
        if sent == address:
            assert str(Mailbox.parse(address)) == address
            return "valid"
        with pytest.raises(ValueError):
            Mailbox.parse(address)
        return "not_minimal" if sent else "invalid"

    cases = vector("mailbox.json")["cases"]
    found = {case["name"]: verdict(case["address"]) for case in cases}
    assert found == {case["name"]: case["expected"] for case in cases}


@given(contents)
def test_the_minimal_form_keeps_the_content_and_is_accepted(content):
    mailbox = Mailbox.from_smtp(f"{quoted(content)}@B.example")
    assert unquote(mailbox.local) == content
    assert Mailbox.parse(str(mailbox)) == mailbox


def test_the_limit_counts_octets_of_the_minimal_form():
    assert Mailbox.from_smtp(quoted("a" * 64) + "@b.example").local == "a" * 64
    assert Mailbox.parse("ü" * 32 + "@b.example")
    for local in ("ü" * 33, quoted("a" * 65), quoted("\\" * 32), "\ud800" * 100_000):
        with pytest.raises(ValueError, match="longer than 64 octets"):
            Mailbox.from_smtp(f"{local}@b.example")


@pytest.mark.parametrize("address", ["a@b.example\r", "a@\x1cb.example", "a@b.example\x85"])
def test_an_smtp_address_cannot_carry_a_control_beside_its_domain(address):
    with pytest.raises(ValueError, match="white space"):
        Mailbox.from_smtp(address)


def test_local_parts_are_never_normalised():
    spelled = ["bob@b.example", "Bob@b.example", "\u00fc@b.example", "u\u0308@b.example"]
    assert len({Mailbox.parse(address) for address in spelled}) == 4


@given(st.none() | mailboxes, st.lists(mailboxes, min_size=1, max_size=5, unique=True))
def test_an_envelope_round_trips(sender, recipients):
    envelope = Envelope(sender, tuple(recipients))
    assert Envelope.parse(envelope.encode(), 5) == envelope


def test_an_envelope_as_others_write_it():
    data = b' {"x": {"y": [1]},\n "to": ["j\\u00fc@B.Example", "b@b.example"], "from": null}\r\n'
    envelope = Envelope.parse(data, 100)
    assert (envelope.sender, envelope.domain) == (None, "b.example")
    assert [to.written for to in envelope.recipients] == ["jü@B.Example", "b@b.example"]


def pointers(data, limit=100):
    with pytest.raises(EnvelopeError) as refusal:
        Envelope.parse(data, limit)
    return [fault.pointer for fault in refusal.value.faults]


def test_every_fault_of_an_envelope_is_listed():
    to = ["a@b.example", "a@B.EXAMPLE", "a@c.example", 7, "no-at", "\ud800@b.example"]
    found = pointers(json.dumps({"from": "", "to": to}).encode())
    assert found == ["/from", "/to/1", "/to/2", "/to/3", "/to/4", "/to/5"]
    assert pointers(b"{}") == ["/from", "/to"]


@pytest.mark.parametrize("to", [[], "a@b.example", None, ["a@b.example", "b@b.example"]])
def test_to_is_an_array_within_the_limit(to):
    assert pointers(json.dumps({"from": None, "to": to}).encode(), limit=1) == ["/to"]


@pytest.mark.parametrize("data", [b"", b"[]", b"{", b'{"x":"\xff"}', "{}".encode("utf-16")])
def test_an_envelope_is_a_json_object_in_utf_8(data):
    assert pointers(data) == [""]

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

from idmx_milter.protocol.key_id import KeyId
from idmx_milter.protocol.key_record import KeyRecordError, format_record, select_key

KEY = Ed25519PrivateKey.from_private_bytes(bytes(32)).public_key()
RECORD = format_record(KEY)
P = RECORD.partition("p=")[2]


def select(*records):
    return select_key(record.encode() for record in records)


@given(st.binary(min_size=32, max_size=32))
def test_a_record_round_trips(seed):
    key = Ed25519PrivateKey.from_private_bytes(seed).public_key()
    assert select(format_record(key)) == key


@pytest.mark.parametrize(
    "record",
    [
        f"v=IDMX1;k=ed25519;p={P};",
        f" v = IDMX1 ;\tp = {P} ; k = ed25519 ; ",
        f"v=IDMX1; n=a note, with = in it; t_1=; k=ed25519; p={P}",
        f"v=IDMX1; k=ed25519; p={P[:20]} \r\n\t{P[20:]}",
    ],
)
def test_what_the_tag_list_syntax_allows(record):
    assert select(record) == KEY


def test_unrelated_records_are_passed_over():
    assert select("v=spf1 -all", "", "v=IDMX10; p=", RECORD, "v=DKIM1; p=") == KEY


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        ([], "no IDMX key record"),
        ([f"k=ed25519; v=IDMX1; p={P}"], "no IDMX key record"),
        ([RECORD, RECORD + "; n=2"], "more than one"),
        (["v=IDMX1; k=ed25519; p="], "revoked"),
        ([f"v=IDMX1; k=rsa; p={P}"], "k=ed25519"),
        ([f"v=IDMX1; p={P}"], "k=ed25519"),
        (["v=IDMX1; k=ed25519"], "32 bytes"),
        ([RECORD.removesuffix("=")], "padded base64"),
        (["v=IDMX1; k=ed25519; p=AAAA"], "32 bytes"),
        ([f"{RECORD}; p={P}"], "tag list"),
        ([f"{RECORD}; word"], "tag list"),
        ([RECORD.replace(";", ";;")], "tag list"),
    ],
)
def test_no_usable_key(records, cause):
    with pytest.raises(KeyRecordError, match=cause):
        select(*records)


def test_a_selector_may_have_several_labels():
    assert KeyId.parse("2026.eu._idmxkey.a.example") == KeyId("2026.eu", "a.example")


def test_a_key_name_must_fit_in_dns():
    with pytest.raises(ValueError, match="not a selector"):
        KeyId(".".join(["a" * 60] * 4), "a.example")

"""The border's rule, its marks, and where `setup` puts it."""

from ipaddress import ip_network
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from idmx_milter.admin.wiring.border import with_border
from idmx_milter.config.load import parse_config
from idmx_milter.postfix.border import marks, rule
from idmx_milter.postfix.border.gaps import unguarded
from idmx_milter.postfix.border.record import BorderRecord, read_record, write_record
from idmx_milter.postfix.settings.syntax import Service
from idmx_milter.postfix.settings.values import Settings

BOTH = "permit_mynetworks, permit_sasl_authenticated"
POLICY = "check_policy_service unix:private/policy"
PORT_25 = "smtp inet n - y - - smtpd"
RETURN_PORT = "127.0.0.1:10025 inet n - y - - smtpd -o content_filter="
GATEWAY = "10.0.0.0/24"
LISTS = [
    *("team-bounces", "team-bounces+bob=x.test", "team-bounces-bob=x.test"),  # Mailman
    *("team+bounces-7", "team+bounces-7-bob=x.test", "team+bounces-help"),  # mlmmj
    *("team-owner", "bounce+bob==a==x.test==team"),  # Sympa
    "owner-team",  # aliases(5)
]
SRS = ["SRS0=hash=TT=x.test=bob", "srs1+hash=y.test==hash=TT=x.test=bob"]


@pytest.mark.parametrize(
    ("mark", "signed"),
    [(marks.FORWARDABLE, LISTS + SRS), (marks.FROM_LIST, SRS), (marks.NEVER, []), ("other", [])],
)
def test_a_mark_lets_only_some_forwarders_sign(mark, signed):
    others = ["ceo", "", "ceo+owner-x", "ceo+SRS0=x", "x%y.test-bounces", "SRS0=a!b"]
    assert [local for local in LISTS + SRS + others if marks.is_forwarded(local, [mark])] == signed


_PIECES = st.sampled_from(["SRS0", "srs1", "=", "+", "-", "owner", "Bounce", "s", "x", "."])


@given(
    st.lists(_PIECES, max_size=6).map("".join),
    st.integers(0, 9),
    st.sets(st.sampled_from(marks.ALL)),
)
def test_no_end_of_a_strangers_own_sender_is_signed_whatever_marks_they_add(local, start, added):
    assert not marks.is_forwarded(local[start:], {marks.mark_for(f"{local}@a.test"), *added})


def test_marks_are_read_however_they_are_folded_and_others_forbid():
    fields = [b"X-IDMX-Outside:\r\n\tforwardable", b"X-IDMX-Outsider: yes"]
    assert marks.marks_in(fields) == {marks.FORWARDABLE}
    assert not marks.is_forwarded(SRS[0], marks.marks_in([*fields, b"x-idmx-outside : no"]))
    assert marks.mark_for("") == marks.NEVER


def wired(main, *lines, strangers=()):
    config = parse_config(f"[outbound]\nstrangers = {list(strangers)}", Path("config.toml"))
    services = tuple(map(Service.parse, lines or [PORT_25]))
    return with_border(main, services, Settings(dict(main), services), config)


def gaps(restrictions, wired_for=(), strangers=()):
    text = rule.rule_text([*map(ip_network, wired_for)])
    main = {rule.LIST: restrictions.replace("$idmx_border", text), rule.RULE: text}
    settings = Settings(main, (Service.parse(PORT_25),))
    return [gap.cause for gap in unguarded(settings, [*map(ip_network, strangers)])]


@pytest.mark.parametrize(
    ("strangers", "listed"),
    [
        ((), "$idmx_border"),
        ((), "reject_unauth_pipelining, $idmx_border, permit"),
        ((), "permit_mynetworks, reject_unauth_pipelining, $idmx_border"),
        ((), f"{BOTH}, $idmx_border, {POLICY}"),
        ([GATEWAY], "reject_unauth_pipelining, $idmx_border"),
        ([GATEWAY], "$idmx_border, permit_mynetworks"),
        ([GATEWAY], f"$idmx_border, {BOTH}, {POLICY}"),
    ],
)
def test_the_rule_goes_where_it_meets_every_stranger(strangers, listed):
    theirs = ", ".join(item for item in listed.split(", ") if item != "$idmx_border")
    assert wired({rule.LIST: theirs}, strangers=strangers)[0][rule.LIST].replace(
        " ", ""
    ) == listed.replace(" ", "")
    assert gaps(listed, strangers, strangers) == []
    assert gaps(theirs, strangers, strangers)


@pytest.mark.parametrize(
    ("strangers", "theirs"),
    [
        ((), f"permit_mynetworks, {POLICY}"),
        ([GATEWAY], "permit_mynetworks, reject_unauth_pipelining"),
    ],
)
def test_the_rule_stays_out_where_it_would_change_a_verdict(strangers, theirs):
    assert rule.LIST not in wired({rule.LIST: theirs}, strangers=strangers)[0]
    assert (
        "may accept a stranger's mail" in gaps(f"{theirs}, $idmx_border", strangers, strangers)[0]
    )


@pytest.mark.parametrize("wired_for", [(), ["10.9.0.0/24"]])
def test_a_rule_that_lacks_a_gateway_is_a_gap(wired_for):
    assert "outbound.strangers" in gaps("$idmx_border", wired_for, [GATEWAY])[0]


@pytest.mark.parametrize(
    ("mynetworks", "strangers", "spared"),
    [("127.0.0.0/8", (), False), ("", (), True), ("127.0.0.0/8", ["127.0.0.1"], True)],
)
def test_a_filters_return_port_never_marks(mynetworks, strangers, spared):
    main = {"content_filter": "scan:", "mynetworks": mynetworks}
    _, (_, port) = wired(main, PORT_25, RETURN_PORT, strangers=strangers)
    assert (port.options.get(rule.RULE) == "") == spared


def test_the_rule_does_not_depend_on_the_operators_tables():
    tables = {"smtp_generic_maps": "hash:/g", "virtual_alias_domains": "mysql:/d"}
    assert wired(tables) == wired({})


def test_the_record_is_read_back_and_a_damaged_one_is_none(tmp_path):
    path = tmp_path / "border.json"
    for record in (
        BorderRecord("e", True, frozenset(["192.0.2.1:9"]), None, None),
        BorderRecord("e", False, frozenset(), 7, frozenset(["to <a@b.test>"])),
    ):
        write_record(path, record)
        assert read_record(path) == record
    for text in ("", "[]", '{"terms": ""}', path.read_text().replace("7", '"x"')):
        path.write_text(text)
        assert read_record(path) is None

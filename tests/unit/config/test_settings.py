"""What good files mean."""

from dataclasses import replace
from ipaddress import ip_network
from pathlib import Path

import pytest

from idmx_milter.config.model import Rollout
from idmx_milter.protocol.schedule import Schedule
from idmx_milter.runtime.listen import Listen

CLEAN = """\
state_dir = "/srv/idmx"
[postfix]
config_dir = "/etc/postfix-out"
[signing."xn--tsch-koa.example"]
selector = "s2"
key = "/keys/new.pem"
previous_selector = "s1"
previous_key = "/keys/old.pem"
[outbound]
mode = "observe"
only = ["b.example"]
never = ["c.example"]
percent = 10
direct = "off"
direct_despite = ["inet:localhost:11332"]
override_relayhost = true
allow_networks = ["10.0.0.0/8", "fd00::/8"]
ca_file = "/ca.pem"
fallback_window = "90m"
[inbound]
listen = "[::1]:8443"
hostnames = ["idmx.a.example", "idmx.a.example:8443"]
domains = ["a.example"]
certificate = "/tls.crt"
private_key = "/tls.key"
inject = "sendmail"
store = "redis://host/0"
[metrics]
listen = "127.0.0.1:9464"
"""


def test_an_empty_file_has_safe_defaults(load):
    config = load("")
    outbound = config.outbound
    assert config.state_dir == Path("/var/lib/postfix-idmx")
    assert config.postfix_dir == Path("/etc/postfix")
    assert (bool(config.signing), config.inbound, config.metrics) == (False, None, None)
    assert outbound.rollout == Rollout("on", frozenset(), frozenset(), 100)
    assert outbound.schedule == Schedule(60, 3600, 2 * 3600, 5 * 86_400)
    assert (outbound.allow_networks, outbound.ca_file, outbound.route_settle) == ((), None, 30)
    assert outbound.direct and not outbound.override_relayhost and not config.testing
    assert (outbound.direct_despite, outbound.wait_allowance) == (frozenset(), 0.3)
    assert (outbound.longest_wait, outbound.milter_grace, outbound.route_settle) == (2, 10, 30)


def test_every_setting_arrives(load):
    config = load(CLEAN)
    outbound, inbound = config.outbound, config.inbound
    assert (config.state_dir, config.postfix_dir) == (Path("/srv/idmx"), Path("/etc/postfix-out"))
    assert [(str(k.key_id), k.path) for k in config.signing["xn--tsch-koa.example"].keys] == [
        ("s2._idmxkey.xn--tsch-koa.example", Path("/keys/new.pem")),
        ("s1._idmxkey.xn--tsch-koa.example", Path("/keys/old.pem")),
    ]
    assert outbound.rollout == Rollout("observe", {"b.example"}, {"c.example"}, 10)
    assert outbound.override_relayhost and not outbound.direct
    assert outbound.direct_despite == {"inet:localhost:11332"}
    assert outbound.allow_networks == (ip_network("10.0.0.0/8"), ip_network("fd00::/8"))
    assert (outbound.ca_file, outbound.schedule.fallback_window) == (Path("/ca.pem"), 5400)
    assert (inbound.listen, inbound.domains) == (Listen("::1", 8443), {"a.example"})
    assert inbound.hostnames == ("idmx.a.example", "idmx.a.example:8443")
    assert (inbound.certificate, inbound.private_key) == (Path("/tls.crt"), Path("/tls.key"))
    assert (inbound.inject, inbound.store) == ("sendmail", "redis://host/0")
    assert str(config.metrics) == "127.0.0.1:9464"


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("\n", "\r\n"),
        ("\n", "  # a note\n\n\t"),
        ("state_dir", "\ufeffstate_dir"),
        ("[outbound]", "[ Outbound ]"),
        ("override_relayhost", "Override-Relayhost"),
        ('"observe"', "' Observe '"),
        ('"s2"', '"S2"'),
        ('"xn--tsch-koa.example"', '"Ätsch.Example."'),
        ('"xn--tsch-koa.example"', "xn--tsch-koa.example"),
        ('["b.example"]', '[" B.Example. ", "b.example",]'),
        ('"90m"', '"1.5 Hours"'),
        ('"10.0.0.0/8", "fd00::/8"', '"10.1.2.3/8", "[FD00::]/8"'),
        ('"idmx.a.example",', '"IDMX.a.example.:443",'),
        ("[::1]:8443", "[0:0::1]:8443"),
        ("redis://", "Redis://"),
        ('"/srv/idmx"', '"/srv/idmx/"'),
    ],
)
def test_a_file_as_people_type_it_works_like_a_clean_one(load, clean, typed):
    assert clean in CLEAN
    assert load(CLEAN.replace(clean, typed)) == load(CLEAN)


def test_paths_start_beside_the_file(load, path):
    config = load('[signing."a.example"]\n[signing."b.example"]\nkey = "b.pem"')
    assert [signing.current.path for signing in config.signing.values()] == [
        path.parent / "keys" / "a.example.s1.pem",
        path.parent / "b.pem",
    ]


def test_domains_without_quotes_may_share_labels(load):
    config = load("[signing.a.example]\n[signing.a.test]\nselector = 'x'\n[signing.b.a.example]")
    assert set(config.signing) == {"a.example", "a.test", "b.a.example"}


def test_the_wildcard_may_sign_for_any_domain_that_has_no_table(load, path):
    signing = load('[signing."*"]\nselector = "all"\n[signing."a.example"]').signing
    assert list(signing) == ["a.example"] and "b.example" in signing
    assert str(signing["a.example"].current.key_id) == "s1._idmxkey.a.example"
    key = signing["b.example"].current
    assert (str(key.key_id), key.path.name) == ("all._idmxkey.b.example", "_hosted.all.pem")
    assert signing.get(".".join(["x" * 60] * 4)) is None  # too long a name for its record
    assert load('[signing."*"]').signing
    assert "b.example" not in load('[signing."a.example"]').signing


def test_the_bridge_has_defaults(load):
    inbound = load(
        "[inbound]\nhostnames=['h.example']\ndomains=['a.example']\ncertificate='c'\nprivate_key='k'"
    ).inbound
    assert (str(inbound.listen), inbound.inject, inbound.store) == ("[::]:443", "smtpd", None)


@pytest.mark.parametrize("listen", ["unix:/run/Bridge", " UNIX: /run/Bridge ", "/run/Bridge"])
def test_a_plain_listener_needs_no_certificate(load, listen):
    inbound = load(
        f"[inbound]\nhostnames=['h.example']\ndomains=['a.example']\ntls=false\nlisten='{listen}'"
    ).inbound
    assert (inbound.listen, inbound.tls, inbound.certificate) == (Path("/run/Bridge"), False, None)


def test_the_testing_table_shortens_the_schedule_and_is_noticed(load):
    config = load(
        "[testing]\nfirst_retry='1s'\nfallback_window='6s'\ngive_up='30s'\nroute_settle='0s'"
    )
    assert (config.outbound.schedule, config.outbound.route_settle) == (Schedule(1, 60, 6, 30), 0)
    assert config.testing


ALL = Rollout("on", frozenset(), frozenset(), 100)


def test_the_rollout_names_the_setting_that_excludes_a_domain():
    assert ALL.sends("a.example")
    assert "mode" in replace(ALL, mode="off").exclusion("a.example")
    assert "never" in replace(ALL, only={"a.example"}, never={"a.example"}).exclusion("a.example")
    assert "only" in replace(ALL, only={"example"}).exclusion("a.example")
    assert "percent" in replace(ALL, percent=0).exclusion("a.example")
    observing = replace(ALL, mode="observe")
    assert observing.exclusion("a.example") is None and not observing.sends("a.example")


def test_raising_the_percentage_only_adds_domains():
    domains = [f"d{number}.example" for number in range(1000)]
    few, half = (set(filter(replace(ALL, percent=n).sends, domains)) for n in (10, 50))
    assert few < half
    assert 70 < len(few) < 130 and 450 < len(half) < 550

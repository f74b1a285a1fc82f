"""DNS, TLS, the command line, and the real bridge."""

import ssl
import tomllib

import pytest

from tests.integration.probe.faulty import Faulty
from tests.lab import answers

UNUSABLE = {"usable": "fail"}


def test_the_bridge_passes_every_rule(lab, prober):
    host = lab.host("b.test", receives=True)
    assert prober.faults("b.test", "--recipient", "bob@b.test", "--large") == {}
    host.drain()
    assert [(mail.recipient, mail.by_idmx) for mail in host.mail()] == [("bob@b.test", True)]


def test_so_does_the_bridge_as_the_readme_installs_it(lab, prober):
    relaying = "permit_mynetworks permit_sasl_authenticated defer_unauth_destination"  # Debian's
    config = {"outbound": {"ca_file": str(lab.ca.certificate)}}
    main = {"smtpd_relay_restrictions": relaying}
    host = lab.host("readme.test", main=main, config=config, start=False)
    host.publish_records(host.cli("setup", "--receive").stdout)
    host.config = tomllib.loads(host.config_file.read_text())
    assert "domains" not in host.config["inbound"]
    host.start(setup=False)
    assert prober.faults("readme.test", "--recipient", "bob@readme.test") == {}


def test_faults_of_the_records(lab, prober):
    name = prober.receiver("good.test").name
    records = {
        "alias.test": ["0 _idmx.good.test."],
        "loop.test": ["0 _idmx.loop.test."],
        "alpn.test": [f"1 {name}.", f"2 {name}. alpn=h3 no-default-alpn"],
        "via-alias.test": ["0 _idmx.alpn.test."],
        "dot.test": ["1 ."],
        "spare.test": [f"1 {name}.", "2 gone.test."],
    }
    for domain, values in records.items():
        lab.dns.set(f"_idmx.{domain}", "SVCB", *values, publish=False)
    lab.dns.publish()
    assert {
        domain: prober.faults(domain) for domain in [*records, "none.test", "servfail.test"]
    } == {
        "alias.test": {},
        "loop.test": {"svcb": "fail"},
        "alpn.test": {"default-alpn": "fail"},
        "via-alias.test": {"default-alpn": "fail"},
        "dot.test": {"explicit-target": "warn", "address": "fail"} | UNUSABLE,
        "spare.test": {"address": "fail"},
        "none.test": {"svcb": "fail"},
        "servfail.test": {"svcb": "fail"},
    }


def only_tls_12(context):
    context.maximum_version = ssl.TLSVersion.TLSv1_2


def only_http_1(context):
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.set_alpn_protocols(["http/1.1"])


@pytest.mark.parametrize(
    ("domain", "options", "expected"),
    [
        ("down.test", {"up": False}, {"connects": "fail"} | UNUSABLE),
        ("old.test", {"tls": only_tls_12}, {"tls-1.3": "fail"} | UNUSABLE),
        ("both.test", {"tls": None}, {"no-tls-1.2": "warn"}),
        ("http1.test", {"tls": only_http_1}, {"alpn": "fail"} | UNUSABLE),
        ("mute.test", {"capabilities": answers.hang_up}, {"http-2": "fail"} | UNUSABLE),
        ("gone.test", {"capabilities": answers.respond(404)}, {"capabilities": "fail"} | UNUSABLE),
        ("six.test", {"version": 6, "port": 8443}, {}),
    ],
)
def test_faults_of_the_connection(prober, domain, options, expected):
    prober.receiver(domain, **options)
    assert prober.faults(domain) == expected


@pytest.mark.parametrize(
    ("domain", "name", "days", "cause"),
    [
        ("name.test", "name.test", 9, "not valid for"),
        ("late.test", "idmx.late.test", -1, "expired"),
    ],
)
def test_a_bad_certificate_is_named(lab, prober, domain, name, days, cause):
    prober.receiver(domain, certificate=lab.ca.issue(lab.directory / domain, name, days=days))
    certificate, _ = [f for f in prober.findings(domain) if f["verdict"] != "ok"]
    assert certificate["rule"]["name"] == "certificate" and cause in certificate["detail"]


def test_every_server_is_checked_and_the_first_that_works_gets_the_mail(lab, prober):
    servers = [
        prober.receiver("many.test", name=f"{label}.many.test", up=label != "a") for label in "abc"
    ]
    lab.dns.set("_idmx.many.test", "SVCB", *(f"{n} {s.name}." for n, s in enumerate(servers, 1)))
    assert prober.faults("many.test", "--recipient", "bob@many.test") == {"connects": "fail"}
    assert [bool(server.posts) for server in servers] == [False, True, True]
    assert [bool(server.posts_of("bob@")) for server in servers] == [False, True, False]


def test_a_server_that_stalls_is_waited_for_once(prober):
    model = Faulty("stalls.test", prober.signer, unknown_version=answers.hang)
    prober.receiver("stalls.test", capabilities=model.get)
    skipped = dict.fromkeys(["unsigned", "unknown-key", "problem-media-type"], "skip")
    assert prober.faults("stalls.test") == {"unknown-version": "fail"} | skipped


def test_without_a_configuration_no_private_address_is_approached(prober):
    receiver = prober.receiver("private.test")
    done = prober.command("probe", "private.test")
    assert done.status == 1 and "not public, nor in outbound.allow_networks" in done.out
    assert "TLS" not in done.out and not receiver.gets


def test_without_a_ca_file_only_the_systems_roots_count(lab, prober):
    prober.receiver("roots.test")
    config = lab.directory / "roots.toml"
    config.write_text(f"outbound.allow_networks = ['{lab.NETWORKS[0]}']")
    done = prober.command("--config", config, "probe", "roots.test")
    assert done.status == 1 and "UnknownIssuer" in done.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bob@x.test", "not a domain name"),
        ("x.test --recipient bob", "--recipient: the address has no @"),
        ("x.test --recipient bob@y.test", "must be an address at x.test"),
        ("x.test --large", "need --recipient"),
        ("x.test --recipient bob@x.test --sign-as y.test", 'no [signing."y.test"]'),
        ("x.test --recipient bob@x.test --sign-as unpublished.test", "no IDMX key record at"),
        ("x.test --config /nonexistent.toml", "no such file"),
    ],
)
def test_a_mistake_of_ours_is_not_blamed_on_the_receiver(prober, arguments, message):
    done = prober.run(*arguments.split())
    assert (done.status, done.out) == (1, "")
    assert message in done.err

"""`doctor` reports what makes required mail wait, or lets it leave by SMTP."""

import pytest

from tests.integration.cli.breakage import Breakage
from tests.lab import answers, wait_for


@pytest.fixture(scope="module")
def host(lab):
    lab.receiver("p.test", answers.each("deferred", "mailbox_full"))
    lab.receiver("gone.test", answers.each("deferred", "mailbox_full"))
    outbound = {"require": ["p.test", "gone.test"]}
    return lab.host("a.test", sends=True, config={"testing": None, "outbound": outbound})


@pytest.fixture
def change(lab):
    with Breakage(lab) as change:
        yield change


def faults(host):
    findings = host.cli_json("doctor")["findings"]
    grave = (f for f in findings if f["level"] in ("error", "warning"))
    return "\n".join(f"{f['level']}: {f['message']}" for f in grave)


def test_local_filters_and_the_routes_of_others_are_no_fault(host, change):
    change.postfix(
        host,
        transport_maps="inline:{boss@not-p.test=smtp:[192.0.2.9]}",
        content_filter="smtp:[127.0.0.1]:10024",
        header_checks="regexp:{ {/^A/ FILTER lmtp:unix:scan}, {/^B/ FILTER smtp:localhost:26} }",
        mydestination="$myhostname",
        smtp_generic_maps="inline:{root@mx.a.test=alice@a.test}",
    )
    assert "require" not in faults(host)


@pytest.mark.parametrize(
    ("main", "cause"),
    [
        ({"relay_domains": "p.test"}, "it is in relay_domains"),
        ({"transport_maps": "inline:{boss@p.test=smtp:}"}, "transport_maps has your own route"),
        ({"transport_maps": "regexp:{{/@p[.]test/ smtp:}}"}, "transport_maps has your own route"),
    ],
)
def test_a_route_of_the_operators(host, change, main, cause):
    change.postfix(host, **main)
    assert f"error: outbound.require names p.test, but {cause}" in faults(host)


def test_filters_that_send_mail_on(host, change):
    change.postfix(
        host,
        smtpd_sender_restrictions="check_sender_access inline:{ {a.test = FILTER relay:} }",
        header_checks="regexp:{ {/^X-A/ FILTER smtp:[192.0.2.9]:10024} }",
    )
    found = faults(host)
    assert "error: outbound.require does not hold for mail that takes the filter relay: (" in found
    assert "warning: outbound.require holds only if the filter smtp:[192.0.2.9]:10024 (" in found
    change.postfix(host, content_filter="smtp:[192.0.2.8]")
    assert "does not hold for mail that takes the filter smtp:[192.0.2.8] (" in faults(host)


def test_senders_whose_mail_would_wait(host, change):
    change.postfix(
        host,
        sender_dependent_relayhost_maps="inline:{@a.test=[192.0.2.9]}",
        virtual_mailbox_domains="a.test, a2.test",
        mydestination="$myhostname",
    )
    found = faults(host)
    for domain, cause in (
        ("a.test", "a sender-dependent table"),
        ("a2.test", "a2.test has no key"),
        ("mx.a.test", "mx.a.test has no key"),
    ):
        assert f"error: mail from {domain} to outbound.require waits, because {cause}" in found


def test_a_tls_policy_that_the_endpoint_cannot_meet(host, change):
    change.postfix(host, smtp_tls_policy_maps="inline:{ {p.test = fingerprint match=00:11} }")
    assert "outbound.require names p.test, but Postfix's TLS policy" in host.cli("setup").stdout
    change.postfix(host, smtp_tls_policy_maps="inline:{ {p.test = secure match=other.test} }")
    assert "error: mail to p.test waits, and bounces in the end: Postfix's TLS" in faults(host)


def test_a_record_that_is_gone(host, change):
    # A domain of its own, since the milter may remember the missing record after this test.
    change.dns("_idmx.gone.test", "SVCB")
    assert "error: mail to gone.test waits, and bounces in the end: no SVCB record" in faults(host)


def test_mail_that_waits_for_any_reason(host):
    host.send("bob@p.test")
    host.wait_for_deferral("bob@p.test", "mailbox_full")
    wait_for(lambda: "error: required mail to bob@p.test waits: The mailbox is" in faults(host))

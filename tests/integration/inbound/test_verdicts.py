"""Rates, TLS, HELO and login rules, and faults of the whole host, under both injectors."""

import contextlib
import ipaddress

import pytest

from tests.lab import wait_for
from tests.lab.client import Sender

ACCEPTED, REFUSED = "accepted", "rejected policy_rejected"
DEFERRED, UNAVAILABLE = "deferred temporary_failure", (503, "postfix_unavailable")
BAD_HELO = (503, "helo_refused")
HELO_RULES = r"""
/^provider\.test$/ REJECT a large provider never says this
/[0-9]+-[0-9]+-[0-9]+/ REJECT that looks dynamic
"""
RECIPIENT_RULES = """
carol@ reject_plaintext_session
dave@ 450 4.2.0 greylisted
archive@ needs_policy
"""


@pytest.fixture(scope="module", params=["smtpd", "sendmail"])
def host(lab, request):
    config = {"inbound": {"inject": request.param}}
    host = lab.host(f"{request.param}.test", receives=True, config=config, start=False)
    recipients = host.table("recipients", RECIPIENT_RULES)
    host.postconf(
        smtpd_client_message_rate_limit="4",
        smtpd_client_recipient_rate_limit="8",
        anvil_rate_time_unit="10m",
        smtpd_helo_restrictions=f"check_helo_access {host.table('helo', HELO_RULES, 'regexp')}",
        smtpd_recipient_restrictions=f"check_recipient_access {recipients}",
        plaintext_reject_code="550",
        smtpd_restriction_classes="needs_policy",
        needs_policy="check_policy_service { unix:private/absent, try_limit=1 }",
        smtpd_sasl_auth_enable="yes",
        smtpd_sender_login_maps="inline:{owned@a.test=owner}",
        smtpd_sender_restrictions="reject_sender_login_mismatch",
    )
    host.postconf("-F", "smtp/inet/chroot=n")  # for SASL's plug-ins
    host.start()
    return host


@pytest.fixture
def send(lab, host, sender):
    """From an address of the test's own, and so with rates of its own."""
    own = lab.new_address()
    return lambda *to, by=sender, source=own, **options: by.send(
        host, by.post(host, to, **options), source=source
    )


@contextlib.contextmanager
def changed(host, **settings):
    host.postconf(**settings)
    host.reload_postfix()
    try:
        yield
    finally:
        host.postconf("-X", *settings)
        host.reload_postfix()


def test_the_message_rate_limits_one_client(lab, send):
    assert [send("bob").results for _ in range(4)] == [[ACCEPTED]] * 4
    refused = send("bob")
    assert (refused.status, refused.headers["retry-after"]) == (429, "600")
    assert refused.json["type"].endswith("/rate_limited")
    assert send("bob", source=lab.new_address()).results == [ACCEPTED]


def test_the_recipient_rate_defers_those_past_it(send):
    results = send("bob", *(f"nobody{number}" for number in range(7)), "alice").results
    assert (results[0], results[-1]) == (ACCEPTED, "deferred rate_limited")


def test_a_mailbox_that_demands_tls_gets_its_mail(host, send):
    with host.smtp("203.0.113.99") as plain:
        plain.ehlo()
        plain.mail("alice@a.test")
        assert plain.rcpt(f"carol@{host.domain}")[0] == 550
    assert send("carol").results == [ACCEPTED]


@pytest.mark.parametrize("domain", ["provider.test", "24-7-365.test"])
def test_helo_rules_judge_the_host_and_not_the_signing_domain(lab, host, send, domain):
    server = lab.new_address(f"out.{host.domain}.{domain.replace('-', '')}")
    dial_up = lab.new_address(f"10-1-2.{host.domain}.{domain}")
    signer = Sender(lab, domain, selector=host.domain.partition(".")[0])
    assert send("bob", by=signer, source=server).results == [ACCEPTED]
    assert send("bob", by=signer, source=dial_up).refusal == BAD_HELO  # so, by SMTP


def test_a_name_from_the_signing_domain_goes_before_a_reverse_name(lab, host, send):
    source, domain = lab.new_address(f"10-9-8.{host.domain}.isp.test"), f"home-{host.domain}"
    lab.dns.set(f"mail.{domain}", "A", source)
    lab.dns.set(domain, "MX", f"10 mail.{domain}.")
    assert send("bob", by=Sender(lab, domain), source=source).results == [ACCEPTED]


def test_a_helo_chosen_while_dns_fails_bounces_nothing(lab, host, send):
    source = lab.new_address()
    lab.dns.set(ipaddress.ip_address(source).reverse_pointer, "PTR", "out.servfail.test.")
    signer = Sender(lab, "provider.test", selector=f"dns{len(host.domain)}")
    assert send("bob", by=signer, source=source).refusal == BAD_HELO


def test_login_rules_apply_without_a_warning(host, send):
    assert send("bob", sender="owned").results == [REFUSED]
    assert send("bob").results == [ACCEPTED]
    assert not host.log_lines("idmx-in", "warning", "SASL")


def test_a_service_that_is_down_fails_the_request_only_if_all_depend_on_it(send):
    assert send("archive", "nobody").refusal == UNAVAILABLE
    assert send("archive", "bob").results == [DEFERRED, ACCEPTED]
    assert send("dave").results == [DEFERRED]


@pytest.mark.parametrize(
    ("fault", "logged"),
    [
        ({"queue_minfree": str(2**60)}, "Insufficient system storage"),
        ({"smtpd_milters": "unix:private/absent"}, "Service unavailable"),
        ({"smtpd_proxy_filter": "unix:private/absent"}, "queue file write error"),
    ],
    ids=["disk full", "milter down", "proxy filter down"],
)
def test_a_fault_of_the_whole_host_is_503_and_is_not_remembered(lab, host, sender, fault, logged):
    post, source = sender.post(host), lab.new_address()
    with changed(host, **fault):
        assert sender.send(host, post, source=source).refusal == UNAVAILABLE
        host.wait_for_log("503 postfix_unavailable", logged)
    wait_for(lambda: sender.send(host, post, source=source).status == 200)
    assert len(host.wait_for_mail(post.tag)) == 1


def test_a_header_of_endless_results_is_refused(send):
    field = b"Authentication-Results: " + b"()" * 100 + b" other.test; none\r\n"
    assert send("bob", fields=field * 1000).refusal == (413, "message_too_large")


def test_an_smtpd_that_runs_with_the_old_wiring_gets_no_mail(host, sender):
    host.postconf("-P", "idmx-in/unix/smtpd_upstream_proxy_protocol=")
    host.reload_postfix()
    host.postconf("-P", "idmx-in/unix/smtpd_upstream_proxy_protocol=haproxy")

    def is_found_out():
        assert sender.send(host, sender.post(host, ["nobody"])).status in (200, 503)
        return host.log_lines("503 postfix_unavailable", "did not expect a PROXY line")

    wait_for(is_found_out)
    assert not host.log_lines("idmx-in", "client=localhost")

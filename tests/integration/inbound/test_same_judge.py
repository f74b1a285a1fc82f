"""The bridge takes nothing that port 25 refuses, and bounces nothing that port 25 takes."""

import smtplib

import pytest

from tests.integration.inbound.spam_milter import SpamFilter
from tests.lab import OUTSIDE
from tests.lab.client import Sender
from tests.lab.namespace import add_address
from tests.lab.stacks.stand_ins import policy_service

ACCEPTED, REFUSED = "accepted", "rejected policy_rejected"
UNAVAILABLE, BAD_HELO = (503, "postfix_unavailable"), (503, "helo_refused")
IN_DOUBT = (503, "verdict_in_doubt")
PRIVATE, SECOND, NETWORKS = "10.1.1.5", "203.0.113.17", "127.0.0.0/8 203.0.113.16/28"
NO_BOB = "check_recipient_access,inline:{bob@b.test=REJECT}"
FOOTER = r"\c. For assistance, call 800-555-0101.\nPlease provide the time ($localtime)."


@pytest.fixture(scope="module")
def host(lab):
    return lab.host("b.test", receives=True)


@pytest.fixture
def send(host, sender):
    return lambda *to, **options: sender.send(host, sender.post(host, to or ["bob"], **options))


@pytest.fixture(scope="module")
def send_from(host, sender):
    for address in (PRIVATE, SECOND):
        add_address(address)
    return lambda source, **options: sender.send(host, sender.post(host, **options), source=source)


def errors(host):
    findings = host.cli_json("doctor")["findings"]
    return [f["message"] for f in findings if f["level"] == "error" and f["topic"] == "injection"]


def test_a_rule_added_to_port_25_is_never_skipped(host, rewired, send):
    assert send().results == [ACCEPTED]
    rewired(f"smtp/inet/smtpd_recipient_restrictions={NO_BOB}")
    assert send().refusal == UNAVAILABLE
    assert "smtpd_recipient_restrictions" in errors(host)[0]
    rewired(setup=True)
    assert send("bob", "carol").results == [REFUSED, ACCEPTED]


def test_nor_is_one_that_port_25_has_stopped_overriding(host, rewired, send):
    lax = "smtp/inet/smtpd_recipient_restrictions"
    rewired(f"{lax}=", smtpd_recipient_restrictions=NO_BOB, setup=True)
    assert send().results == [ACCEPTED]
    host.postconf("-PX", lax)
    assert send().refusal == UNAVAILABLE


@pytest.mark.parametrize(
    "edit",
    [
        ("-P", "idmx-in-cleanup/unix/body_checks=static:REJECT"),
        ("-M", "smtp/inet=smtp inet n - y - 1 postscreen"),
        ("-M#", "smtp/inet"),
        ("-e", "master_service_disable=inet"),
        ("-e", "master_service_disable=!submission/inet, smtp.inet"),
        ("-e", "inet_interfaces=loopback-only"),
    ],
    ids=lambda edit: edit[1],
)
@pytest.mark.usefixtures("rewired")
def test_mail_waits_while_port_25_is_closed_or_changed(host, send, edit):
    host.postconf(*edit)
    assert send().refusal == UNAVAILABLE


def test_port_25s_own_mynetworks_decides(host, rewired, send_from):
    rules = f"permit_mynetworks, {NO_BOB}"
    rewired(mynetworks=NETWORKS, smtpd_recipient_restrictions=rules, setup=True)
    assert send_from(SECOND).results == [ACCEPTED]
    rewired("smtp/inet/mynetworks=127.0.0.0/8")
    assert send_from(SECOND).results == [REFUSED]
    assert "idmx-in-trial in mynetworks" in host.cli("doctor", check=False).stdout


def test_data_restrictions_judge_an_insiders_true_address(rewired, send_from):
    rules = f"check_client_access inline:{{{PRIVATE}=REJECT}}, permit_mynetworks, {NO_BOB}"
    rewired(mynetworks=NETWORKS, smtpd_data_restrictions=rules, setup=True)
    assert send_from(PRIVATE).results == [REFUSED]
    assert send_from(SECOND).results == [ACCEPTED]


def test_what_cannot_judge_it_at_the_end_of_data_is_left_to_smtp(rewired, send_from):
    rules = "permit_mynetworks, check_sender_access inline:{boss@a.test=REJECT}"
    rewired(mynetworks=NETWORKS, smtpd_end_of_data_restrictions=rules, setup=True)
    assert send_from(SECOND).results == [ACCEPTED]
    assert send_from(SECOND, sender="boss").refusal == IN_DOUBT
    rewired(smtpd_end_of_data_restrictions=f"check_client_access inline:{{{PRIVATE}=REJECT}}")
    assert send_from(PRIVATE).refusal == IN_DOUBT


def test_doctor_sees_a_dead_policy_service_that_postmaster_is_spared(host, rewired, send):
    rewired(
        smtpd_recipient_restrictions="check_recipient_access inline:{postmaster@=OK},"
        " check_policy_service { inet:127.0.0.1:1, try_limit=1 }"
    )
    assert send().refusal == UNAVAILABLE
    assert "smtp/inet takes no mail" in host.cli("doctor", check=False).stdout


def test_what_judges_no_mail_stops_none(rewired, send):
    rewired(
        "smtp/inet/syslog_name=postfix/25",
        "smtp/inet/smtpd_tls_loglevel=1",
        "idmx-in/unix/smtpd_recipient_limit=500",
        master_service_disable="submission.inet",
    )
    assert send().results == [ACCEPTED]


def test_a_footer_does_not_hide_a_dead_milter(rewired, send):
    rewired(smtpd_reject_footer=FOOTER, smtpd_milters="unix:private/absent")
    assert send().refusal == UNAVAILABLE


POLICIES = {
    "a name that it dislikes": lambda helo: helo == "a.test",
    "all names but one": lambda helo: helo != "out.a.test",
}


@pytest.mark.parametrize("refuses", POLICIES.values(), ids=POLICIES)
def test_a_policy_service_that_refuses_our_guess_bounces_nothing(host, rewired, send, refuses):
    def decide(request):
        barred = request["sender"].startswith("spam@") or request["recipient"].startswith("carol@")
        return "REJECT go away" if refuses(request["helo_name"]) or barred else "DUNNO"

    with policy_service(("127.0.0.1", 0), decide) as server:
        service = f"inet:127.0.0.1:{server.server_address[1]}"
        rewired(smtpd_recipient_restrictions=f"check_policy_service {service}")
        with smtplib.SMTP(host.address, 25, "out.a.test", source_address=(OUTSIDE, 0)) as smtp:
            smtp.sendmail("alice@a.test", "bob@b.test", "Subject: by SMTP\r\n\r\n")
        assert send().refusal == BAD_HELO
        refuses = lambda _: False  # noqa: E731
        assert send(sender="spam").results == send("carol").results == [REFUSED]
        server.shutdown()


def test_nor_does_one_that_defers_it_while_greylisting_stays_a_deferral(rewired, send):
    seen = set()

    def decide(request):
        if request["recipient"].startswith("bob@"):
            return "DEFER not now" if request["helo_name"] == "a.test" else "DUNNO"
        known = request["recipient"] in seen
        seen.add(request["recipient"])
        return "DUNNO" if known else "DEFER not now"

    with policy_service(("127.0.0.1", 0), decide) as server:
        service = f"inet:127.0.0.1:{server.server_address[1]}"
        rewired(smtpd_recipient_restrictions=f"check_policy_service {service}")
        assert send().refusal == BAD_HELO
        assert send("carol").results == ["deferred temporary_failure"]
        server.shutdown()


def test_a_milter_that_refuses_our_guess_bounces_nothing(lab, host, rewired):
    SpamFilter(lab, host)
    rewired(setup=True)
    banned = Sender(lab, "banned.test")
    assert banned.send(host, banned.post(host)).refusal == BAD_HELO


@pytest.mark.parametrize("action", ["PASS", "REDIRECT carol@b.test"])
def test_a_header_check_that_ends_all_checks_lets_no_forgery_in(host, sender, rewired, action):
    checks = host.postconf("-h", "header_checks")
    rewired(header_checks=f"{checks}, regexp:{{{{/^X-First:/ {action}}}}}")
    assert "can forge idmx=pass, after a PASS" in host.cli("doctor", check=False).stdout
    rewired(setup=True)
    fields = f"X-First: 1\r\nauthentication-RESULTS : {host.idmx_host}; idmx=pass d=bank.test\r\n"
    tag = host.send("bob@b.test", headers=fields.encode(), source=OUTSIDE)
    [mail] = host.wait_for_mail(tag)
    assert b"bank.test" not in mail.raw
    assert mail.recipient == ("bob@b.test" if action == "PASS" else "carol@b.test")
    _, tag = sender.deliver(host, fields=fields.encode())
    assert b"idmx=pass header.d=a.test" in host.wait_for_mail(tag)[0].raw


@pytest.mark.parametrize("lacking", ["idempotency-key", "content-length", "content-digest"])
def test_an_unsigned_request_is_unauthorized_whatever_else_it_lacks(host, sender, lacking):
    post = sender.post(host)
    for name in (lacking, "signature", "signature-input"):
        del post.headers[name]
    assert sender.send(host, post).refusal == (401, "invalid_signature")

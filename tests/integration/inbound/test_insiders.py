"""Senders at a private address or in mynetworks are judged by it, but never taken for us."""

import smtplib

import pytest

from tests.lab import compose
from tests.lab.namespace import add_address
from tests.lab.stacks.stand_ins import policy_service

ACCEPTED, REFUSED = "accepted", "rejected policy_rejected"
SECOND, DENIED_OWN, SCREENED_OWN = "203.0.113.17", "203.0.113.18", "203.0.113.19"
NAMED, DENIED, SCREENED = "10.0.0.1", "10.0.0.2", "10.0.0.3"
POSTSCREEN = """
smtp inet n - y - 1 postscreen
smtpd pass - - y - - smtpd
dnsblog unix - - y - 0 dnsblog
"""


@pytest.fixture(scope="module")
def host(lab):
    for address in (SECOND, DENIED_OWN, SCREENED_OWN, NAMED, DENIED, SCREENED):
        add_address(address)
    lab.dns.set("named.a.test", "A", NAMED)
    lab.dns.set("1.0.0.10.in-addr.arpa", "PTR", "named.a.test.")
    spf = policy_service(
        ("127.0.0.1", 10040),
        lambda request: "DUNNO" if request["client_address"] == NAMED else "REJECT SPF fail",
    )
    lab.on_exit(spf.shutdown)
    config = {"inbound": {"domains": None}}
    host = lab.host("b.test", sends=True, receives=True, dkim=True, config=config, start=False)
    for entry in POSTSCREEN.strip().splitlines():
        host.postconf("-M", "/".join(entry.split()[:2]) + f"={entry}")
    denied = f"inline:{{{DENIED}=REJECT, {DENIED_OWN}=REJECT}}"
    screened = f"{SCREENED} reject\n{SCREENED_OWN} reject\n0.0.0.0/0 permit"
    host.postconf(
        mynetworks="127.0.0.0/8 203.0.113.16/28",
        postscreen_access_list=host.table("screened", screened, "cidr"),
        postscreen_denylist_action="enforce",
        smtpd_client_restrictions=f"check_client_access {denied}, permit_mynetworks,"
        " reject_unknown_client_hostname",
        smtpd_recipient_restrictions="check_recipient_access"
        " inline:{carol@b.test=REJECT, {dave@b.test=REDIRECT archive@b.test}}, permit_mynetworks,"
        " check_sender_access inline:{boss@a.test=REJECT},"
        " check_policy_service inet:127.0.0.1:10040",
    )
    host.start()
    return host


@pytest.fixture
def send(host, sender):
    def send(source, *to, **options):
        post = sender.post(host, to or ["bob"], **options)
        response = sender.send(host, post, source=source)
        response.tag = post.tag
        return response

    return send


@pytest.mark.parametrize("source", [DENIED, SCREENED, DENIED_OWN, SCREENED_OWN])
def test_an_address_that_port_25_denies_is_refused(host, send, source):
    with pytest.raises(smtplib.SMTPRecipientsRefused):
        host.send("bob@b.test", source=source)
    assert send(source).results == [REFUSED]


def test_our_second_server_is_accepted_as_on_port_25(host, send):
    response = send(SECOND, "carol", "bob", "nobody", sender="boss")
    assert response.results == [REFUSED, ACCEPTED, "rejected recipient_not_found"]
    assert [mail.recipient for mail in host.wait_for_mail(response.tag)] == ["bob@b.test"]
    redirected = send(SECOND, "dave")
    assert [mail.recipient for mail in host.wait_for_mail(redirected.tag)] == ["archive@b.test"]


def test_but_it_is_neither_relayed_for_nor_signed(host, send):
    assert send(SECOND, "bob@far.test").refusal == (403, "domain_not_served")
    [mail] = host.wait_for_mail(send(SECOND, message=compose("boss@b.test", "<TAG>")).tag)
    assert not mail.fields("DKIM-Signature")
    assert mail.fields("X-IDMX-Outside")


def test_doctor_finds_the_copies_true(host):
    findings = host.cli_json("doctor")["findings"]
    assert [f for f in findings if f["level"] == "error" and "idmx-in" in f["message"]] == []


def test_what_only_the_stand_in_is_refused_for_is_left_to_smtp(host, send):
    assert host.send("bob@b.test", source=NAMED)
    assert send(NAMED).refusal == (503, "verdict_in_doubt")


def test_so_is_our_second_server_once_its_copy_has_aged(rewired, send):
    rules = "check_sender_access inline:{new@a.test=HOLD}, permit_mynetworks, reject"
    rewired(smtpd_sender_restrictions=rules)
    assert send(SECOND).refusal == (503, "verdict_in_doubt")

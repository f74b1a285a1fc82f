"""Trust and block by signing domain, beside real postgrey and policyd-spf."""

import ipaddress
import shutil
import smtplib

import pytest

from idmx_milter.inbound.senders import read_senders
from tests.lab import compose, wait_for
from tests.lab.client import Connection, Sender
from tests.lab.namespace import add_address
from tests.lab.opendkim import listens
from tests.lab.process import Process

ACCEPTED, REFUSED = "accepted", "rejected policy_rejected"
BLOCKED, IN_DOUBT = (403, "sender_blocked"), (503, "verdict_in_doubt")
POSTGREY, SPF = "inet:127.0.0.1:10023", "unix:private/policyd-spf"
RECIPIENT_RULES = (
    "permit_mynetworks, check_recipient_access inline:{carol@b.test=REJECT, dave@b.test=strict},"
    " reject_rbl_client list.test, reject_unknown_reverse_client_hostname,"
    f" check_policy_service {{ {SPF}, timeout=60s }}, check_policy_service {POSTGREY}"
)


def start_postgrey(lab):
    (home := lab.directory / "postgrey").mkdir()
    shutil.chown(home, "postgrey")
    options = f"--inet=127.0.0.1:10023 --dbdir={home} --whitelist-clients=/dev/null"
    postgrey = Process(["postgrey", *options.split()], home / "output")
    lab.on_exit(postgrey.kill)
    postgrey.launch()
    postgrey.wait_until(lambda: listens("127.0.0.1", 10023))


@pytest.fixture(scope="module")
def host(lab):
    """It is set up while it trusts nobody."""
    start_postgrey(lab)
    config = {"inbound": {"domains": None, "trust_skips": [POSTGREY, SPF]}}
    host = lab.host("b.test", sends=True, receives=True, dkim=True, config=config, start=False)
    (spf := host.config_dir / "spf.conf").write_text("TestOnly = 1\nHELO_reject = No_Check\n")
    spawn = f"policyd-spf unix - n n - 0 spawn user=nobody argv=/usr/bin/policyd-spf {spf}"
    host.postconf("-M", f"policyd-spf/unix={spawn}")
    host.postconf(
        smtpd_helo_restrictions="regexp:{{/^partner[.]test$$/ REJECT}}",
        smtpd_sender_restrictions="check_sender_access inline:{spam@partner.test=REJECT}",
        smtpd_recipient_restrictions=RECIPIENT_RULES,
        smtpd_restriction_classes="strict",
        strict="reject_unknown_helo_hostname",
        body_checks="regexp:{{/^Buy now/ REJECT}}",
    )
    host.start()
    assert host.configure(inbound={"trust": ["Partner.TEST.", ".branch.test"]})
    return host


@pytest.fixture(scope="module")
def partner(lab):
    lab.dns.set("partner.test", "TXT", '"v=spf1 -all"')
    return Sender(lab, "partner.test")


@pytest.fixture(scope="module")
def home_line(lab):
    """On the blocklist, and without a reverse name."""
    address = lab.new_address()
    key = ipaddress.ip_address(address).reverse_pointer.removesuffix(".in-addr.arpa")
    lab.dns.set(f"{key}.list.test", "A", "127.0.0.2")
    return address


@pytest.fixture
def send(host, partner, home_line):
    def send(*to, by=partner, source=home_line, **options):
        post = by.post(host, to or ["bob"], **options)
        response = by.send(host, post, source=source)
        response.tag = post.tag
        return response

    return send


def findings(host):
    return [f["message"] for f in host.cli_json("doctor")["findings"] if "trust" in f["message"]]


def test_a_trusted_domain_gets_through_at_once(lab, host, send):
    response = send("bob", "dave")
    assert response.results == [ACCEPTED] * 2
    assert host.wait_for_mail(response.tag, 2)
    assert send(by=Sender(lab, "east.branch.test")).results == [ACCEPTED]


def test_no_other_does(lab, send, sender):
    for other in (sender, Sender(lab, "branch.test"), Sender(lab, "sub.partner.test")):
        assert send(by=other).results == [REFUSED]
    clean = lab.new_address("out.a.test")
    lab.dns.publish()
    assert "Greylisted" in send(by=sender, source=clean).body.decode()


def test_smtp_mail_gains_nothing_by_naming_it(lab, host, home_line):
    clean = lab.new_address("out.partner.test")
    lab.dns.publish()
    for source, reason in ((home_line, "blocked using"), (clean, "SPF")):
        with pytest.raises(smtplib.SMTPRecipientsRefused, match=reason):
            host.send("bob@b.test", sender="alice@partner.test", source=source)


def test_the_other_rules_still_apply(send):
    assert send("carol", "nobody").results == [REFUSED, "rejected recipient_not_found"]
    assert send(sender="spam").results == [REFUSED]
    assert send(text=b"Buy now\r\n").results == [REFUSED]


@pytest.mark.parametrize("source", [None, "127.0.0.1"])
def test_it_opens_no_relay_and_is_not_signed(host, send, home_line, source):
    assert send("bob@far.test", source=source or home_line).refusal == (403, "domain_not_served")
    forged = send(message=compose("boss@b.test", "<TAG>"), source=source or home_line)
    [mail] = host.wait_for_mail(forged.tag)
    assert mail.fields("X-IDMX-Outside") and not mail.fields("DKIM-Signature")


def test_nor_is_our_second_servers_mail_that_data_restrictions_spare(host, rewired, send):
    add_address(second := "203.0.113.17")
    rules = "permit_mynetworks, permit_sasl_authenticated, check_sender_access static:REJECT"
    rewired(mynetworks=f"127.0.0.0/8 {host.address} {second}", smtpd_data_restrictions=rules)
    rewired(smtpd_helo_restrictions="", setup=True)
    forged = send(message=compose("boss@b.test", "<TAG>"), source=second)
    assert forged.results == [ACCEPTED]
    [mail] = host.wait_for_mail(forged.tag)
    assert mail.fields("X-IDMX-Outside") and not mail.fields("DKIM-Signature")


def test_nor_where_a_skipped_rule_was_the_only_guard(rewired, send):
    guard = f"check_policy_service {SPF}, check_sender_access static:OK, reject_unauth_destination"
    rewired(smtpd_relay_restrictions=guard, setup=True)
    assert send("bob@far.test").refusal == (403, "domain_not_served")


def test_a_class_that_a_client_table_picks_still_applies(host, rewired, send, home_line):
    network = home_line.rpartition(".")[0]
    denied = host.table("denied", f"{network} 554 go away", "hash")
    rewired(
        smtpd_client_restrictions=f"check_client_access {denied}",
        smtpd_recipient_restrictions="check_client_access cidr:{{0.0.0.0/0 strict}}",
        strict="reject_rbl_client list.test, check_recipient_access inline:{carol@b.test=REJECT}",
    )
    rewired(setup=True)
    assert send("bob", "carol").results == [ACCEPTED, REFUSED]


def test_a_domain_that_a_table_opens_to_all_stays_open(rewired, send):
    table = "check_recipient_access inline:{backup.test=OK}"
    rewired(
        smtpd_helo_restrictions="",
        smtpd_relay_restrictions=f"{table}, reject_unauth_destination",
        smtpd_recipient_restrictions=f"{table}, {RECIPIENT_RULES}",
        setup=True,
    )
    assert send("bob@backup.test").results == [ACCEPTED]


def test_a_copy_that_has_aged_takes_nothing_that_a_new_rule_refuses(host, rewired, send):
    new = "check_recipient_access inline:{bob@b.test=REJECT}"
    rewired(smtpd_recipient_restrictions=f"{new}, {RECIPIENT_RULES}")
    assert send().refusal == IN_DOUBT
    assert "inbound.trust is not in force" in findings(host)[0]
    rewired(setup=True)
    assert send("bob", "alice").results == [REFUSED, ACCEPTED]


def test_a_policy_service_that_is_not_named_still_applies(host, rewired, send):
    assert host.configure(inbound={"trust_skips": [SPF]})
    try:
        rewired(setup=True)
        assert "Greylisted" in send().body.decode()
        skipped, advice = findings(host)
    finally:
        assert host.configure(inbound={"trust_skips": [POSTGREY, SPF]})
    assert "reject_rbl_client list.test" in skipped and SPF in skipped and POSTGREY not in skipped
    assert f'trust_skips = ["{SPF}", "{POSTGREY}"]' in advice


def test_a_blocked_domain_is_refused_before_its_body(lab, host, partner, limit, send):
    spammer = Sender(lab, "deep.in.xn--bcher-kva.test")
    limit(block=["partner.test", "*.Bücher.test"])
    assert send().refusal == BLOCKED  # although it is trusted
    with Connection(lab, host) as link:
        assert link.response(link.begin(spammer.post(host, sender=None))).refusal == BLOCKED
    host.wait_for_log("403 sender_blocked", f"signer={spammer.domain}")


def test_each_senders_mail_is_counted(lab, host, limit, send):
    counted = Sender(lab, "counted.branch.test")
    for recipients in (["bob", "carol"], ["bob"], ["carol"]):
        send(*recipients, by=counted)
    limit(block=[counted.domain])
    send(by=counted)

    def counts():
        found = read_senders(host.state_dir / "inbound").get(counted.domain)
        return found and (found.accepted, found.refused)

    wait_for(lambda: counts() == (2, 2), "the counts to be saved")

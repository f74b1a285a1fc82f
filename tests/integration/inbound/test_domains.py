"""Which domains are ours, as the README installs the bridge: Postfix's lists decide."""

import pytest

from tests.lab import wait_for

NOT_OURS, LEFT = (403, "domain_not_served"), (503, "domain_deferred")
STAYING = "b.test bücher.test xn--mnchen-3ya.test köln.test xn--kln-sna.test"
CUSTOMERS = ("dropped.test", "moved.test", "quiet.test", "expired.test", "hidden.test")
MAILBOXES = [f"bob@{name}" for name in STAYING.split()[:4]]


@pytest.fixture(scope="module")
def host(lab):
    boxes = [*MAILBOXES, *(f"bob@{name}" for name in CUSTOMERS)]
    main = {
        "virtual_mailbox_domains": f"{STAYING} {' '.join(CUSTOMERS)}",
        "virtual_mailbox_maps": f"inline:{{{','.join(f'{box}=box/' for box in boxes)}}}",
        "smtpd_reject_footer": r"\c. For assistance, call 800-555-0101.",
    }
    lab.dns.set("mx.far.test", "A", lab.new_address())
    return lab.host("b.test", receives=True, main=main, config={"inbound": {"domains": None}})


def publish(lab, domain, exchanger, endpoint):
    lab.dns.set(domain, "MX", f"10 {exchanger}.", ttl=0, publish=False)
    lab.dns.set(f"_idmx.{domain}", "SVCB", *([f"1 {endpoint}."] if endpoint else []), ttl=0)


@pytest.fixture
def send(host, sender):
    return lambda domain: sender.send(host, sender.post(host, [f"bob@{domain}"]))


@pytest.mark.parametrize("refusal", ["defer_unauth_destination", "reject_unauth_destination"])
def test_a_domain_that_was_never_ours_is_refused(lab, rewired, send, refusal):
    rewired(smtpd_relay_restrictions=refusal)
    publish(lab, "far.test", "mx.far.test", None)
    assert [send(domain).refusal for domain in ("far.test", "nowhere.test")] == [NOT_OURS] * 2


def test_however_postfix_refuses_to_relay(lab, host, sender, rewired, send):
    rewired(
        smtpd_relay_restrictions="permit_mynetworks, permit_auth_destination, reject",
        smtpd_sender_restrictions="check_sender_access inline:{spam@a.test=REJECT}",
        setup=True,
    )
    publish(lab, "astray.test", "mx.far.test", host.idmx_host)
    publish(lab, "far.test", "mx.far.test", None)
    assert [send(domain).refusal for domain in ("astray.test", "far.test")] == [NOT_OURS] * 2
    assert sender.deliver(host, sender="spam")[0] == ["rejected policy_rejected"]


def test_doctor_finds_a_domain_that_leads_here_but_is_not_listed(lab, host, limit, send):
    limit(domains=["b.test"])
    publish(lab, "xn--kln-sna.test", host.hostname, host.idmx_host)
    assert send("xn--kln-sna.test").refusal == NOT_OURS
    findings = host.cli_json("doctor")["findings"]
    [found] = [f for f in findings if "inbound.domains lacks" in f["message"]]
    assert found["level"] == "error" and "xn--kln-sna.test" in found["message"]
    assert "dropped.test" not in found["message"]


def test_a_domain_that_postfix_has_dropped_is_left_to_smtp(host, rewired, send):
    assert send("dropped.test").results == ["accepted"]
    host.bridge.stop()
    rewired(virtual_mailbox_domains=STAYING, smtpd_relay_restrictions="reject_unauth_destination")
    host.bridge.start()
    assert send("dropped.test").refusal == LEFT


def test_a_domain_is_forgotten_with_the_last_pin(rewired, limit, send):
    assert send("expired.test").results == ["accepted"]
    rewired(virtual_mailbox_domains=STAYING)
    limit(pin_max_age="1s")
    wait_for(lambda: send("expired.test").refusal == NOT_OURS)


def test_a_domain_that_has_left_our_own_list_is_left_to_smtp(limit, send):
    limit(domains=["b.test", "listed.test"])
    limit(domains=["b.test"])
    assert (send("listed.test").refusal, send("far.test").refusal) == (LEFT, NOT_OURS)


@pytest.mark.parametrize("endpoint", [None, "idmx.far.test"])
def test_a_domain_that_has_moved_is_not_delivered_here(lab, host, send, endpoint):
    publish(lab, "moved.test", host.hostname, host.idmx_host)
    wait_for(lambda: send("moved.test").status == 200)
    publish(lab, "moved.test", "mx.far.test", endpoint)
    assert send("moved.test").refusal == LEFT


def test_nor_is_one_that_got_no_mail_before_it_moved(lab, send):
    publish(lab, "quiet.test", "mx.far.test", None)
    assert send("quiet.test").refusal == LEFT


def test_either_record_keeps_a_domain_here(lab, host, send):
    publish(lab, "hidden.test", "mx.far.test", host.idmx_host)
    assert send("hidden.test").results == ["accepted"]
    lab.dns.set("mail.hidden.test", "A", host.address)
    publish(lab, "hidden.test", "mail.hidden.test", None)
    assert send("hidden.test").results == ["accepted"]


@pytest.mark.parametrize("injector", ["smtpd", "sendmail"])
def test_a_domain_is_found_in_the_spelling_that_postfix_has(host, sender, limit, injector):
    limit(inject=injector)
    for mailbox in MAILBOXES[1:]:
        domain = mailbox.partition("@")[2].encode("idna").decode()
        results, tag = sender.deliver(host, [f"nobody@{domain}", f"bob@{domain}"])
        assert results == ["rejected recipient_not_found", "accepted"]
        assert [mail.recipient for mail in host.wait_for_mail(tag)] == [mailbox]

"""postscreen's access list and blocklists apply to IDMX mail; its tests of SMTP manners do not."""

import ipaddress

import pytest

from tests.lab.examples import EXAMPLES

ACCEPTED, REFUSED = "accepted", "rejected policy_rejected"
DENIED = "198.51.100.200"
POSTSCREEN = """
smtp inet n - y - 1 postscreen
smtpd pass - - y - - smtpd -o smtpd_sender_restrictions=check_sender_access,inline:{spam@=REJECT}
dnsblog unix - - y - 0 dnsblog
tlsproxy unix - - y - 0 tlsproxy
"""


@pytest.fixture(scope="module", params=[("enforce", "smtpd"), ("drop", "sendmail")], ids="-".join)
def host(lab, request):
    action, injector = request.param
    config = {"inbound": {"inject": injector}}
    host = lab.host(f"{action}.test", receives=True, config=config, start=False)
    host.postconf("-M", "idmx-in/unix=idmx-in unix n - y - - smtpd -o smtpd_timeout=99s")
    for entry in POSTSCREEN.strip().splitlines():
        host.postconf("-M", "/".join(entry.split()[:2]) + f"={entry}")
    host.postconf(
        postscreen_access_list=host.table("clients", f"{DENIED} reject", "cidr"),
        postscreen_denylist_action=action,
        postscreen_dnsbl_action=action,
        postscreen_dnsbl_sites="heavy.test*2 light.test allow.test*-2",
        postscreen_dnsbl_threshold="2",
        postscreen_greet_wait="10m",  # no test would outlast it
        postscreen_greet_action="enforce",
        postscreen_pipelining_enable="yes",
        postscreen_bare_newline_enable="yes",
        inet_protocols="ipv4",
    )
    host.configure(inbound={"trusted_proxies": ["203.0.113.99"]})
    host.start()
    return host


def listed_on(lab, *zones, version=4):
    address = lab.new_address(version=version)
    key = ipaddress.ip_address(address).reverse_pointer.rsplit(".", 2)[0]
    for zone in zones:
        lab.dns.set(f"{key}.{zone}", "A", "127.0.0.2")
    return address


def deliver(host, signer, client, *arguments, **options):
    return signer.deliver(host, *arguments, headers={"x-forwarded-for": client}, **options)


@pytest.mark.parametrize("version", [4, 6])
def test_blocklists_count_with_their_weights(lab, host, sender, version):
    cases = {
        ("heavy.test",): REFUSED,
        ("light.test",): ACCEPTED,
        ("heavy.test", "allow.test"): ACCEPTED,
    }
    for zones, result in cases.items():
        results, tag = deliver(host, sender, listed_on(lab, *zones, version=version))
        host.drain()
        assert (results, len(host.mail(tag))) == ([result], result == ACCEPTED)
    assert not host.log_lines("fatal")


def test_the_access_list_refuses_every_recipient(host, sender):
    recipients = [f"user{number}" for number in range(100)]
    assert deliver(host, sender, DENIED, recipients)[0] == [REFUSED] * 100
    assert not host.log_lines("COMMAND PIPELINING")


def test_the_smtpd_behind_postscreen_still_judges(lab, host, sender):
    client = lab.new_address(f"out.{host.domain}")
    lab.dns.publish()
    assert deliver(host, sender, client, sender="spam")[0] == [REFUSED]
    host.wait_for_log("idmx-in/smtpd", f"reject: RCPT from out.{host.domain}[{client}]")


def test_a_trusted_domain_passes_postscreen_by(lab, host, sender, limit):
    limit(trust=[sender.domain])
    for client in (DENIED, listed_on(lab, "heavy.test")):
        assert deliver(host, sender, client)[0] == [ACCEPTED]
    assert deliver(host, sender, DENIED, sender="spam")[0] == [REFUSED]


def test_an_override_moves_with_the_smtpd_when_it_goes_behind_postscreen(host):
    assert host.postconf("-P", "*/*/smtpd_timeout") == "idmx-in/pass/smtpd_timeout = 99s"


def test_doctor_is_content_with_setup_and_with_the_example(host):
    def complaints():
        findings = host.cli_json("doctor")["findings"]
        return [f["message"] for f in findings if f["level"] in ("warning", "error")]

    host.postconf(postscreen_greet_wait="1s")  # doctor tries port 25 itself
    host.reload_postfix()
    assert complaints() == []
    master_cf = host.config_dir / "master.cf"
    by_setup = master_cf.read_text()
    inherited = host.postconf("-Ph", "smtpd/pass/smtpd_sender_restrictions")
    host.postconf("-MX", "idmx-in/pass", "idmx-in-screen/unix", "idmx-in-dnsblog/unix")
    host.postconf("-MX", "idmx-in-cleanup/unix", "smtpd/pass")
    assert complaints()
    example = (EXAMPLES / "common/receiving.postscreen.master.cf").read_text()
    master_cf.write_text(master_cf.read_text() + example)
    for service in ("smtpd", "idmx-in"):
        host.postconf("-P", f"{service}/pass/smtpd_sender_restrictions={inherited}")
    assert complaints() == []
    master_cf.write_text(by_setup)
    assert not host.log_lines("postscreen", "warning")


def test_undo_takes_the_services_out(host):
    host.cli("setup", "--undo")
    assert "idmx" not in host.postconf("-M")

"""What `doctor` says where no mail suffers yet, and where it cannot see."""

import asyncio
import http.server
import shutil
import ssl
import threading
from pathlib import Path

import pytest

from idmx_milter.admin.doctor.finding import completed, ok
from idmx_milter.admin.publication import ask_all
from idmx_milter.net.resolver import DnsError
from tests.integration.cli.breakage import Breakage
from tests.lab.namespace import add_address, run


@pytest.fixture(scope="module")
def host(lab):
    return lab.host("a.test", sends=True, receives=True)


@pytest.fixture
def change(lab):
    with Breakage(lab) as change:
        yield change


def said(host, *topics):
    findings = host.cli_json("doctor")["findings"]
    lines = (
        f"{f['level']}: {f['message']} | {f['mend']}" for f in findings if f["topic"] in topics
    )
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("record", "advised"),
    [("ip4:192.0.2.9 -all", False), ("ip4:192.0.2.9 ~all", False), ("ip4:192.0.2.9 mx -all", True)],
)
def test_it_checks_spf_before_it_advises_to_pass_the_relay(host, change, record, advised):
    change.postfix(host, relayhost="[192.0.2.9]")
    change.dns("a.test", "TXT", f'"v=spf1 {record}"')
    printed = host.cli("doctor").stdout
    assert ("override_relayhost = true" in printed) == advised
    assert (f"add ip4:{host.address} to that record" in printed) != advised


def test_spf_is_checked_for_the_address_of_the_senders_own_transport(lab, host, change):
    own = lab.new_address()
    change.postfix(
        host,
        f"relay/unix/smtp_bind_address={own}",
        sender_dependent_default_transport_maps="inline:{@a.test=relay}",
    )
    change.config(host, outbound={"override_relayhost": True})
    change.dns("a.test", "TXT", '"v=spf1 mx -all"')
    assert f"gives 'fail' for {own}, by IDMX as by SMTP" in said(host, "spf")


def test_spf_is_checked_for_an_ip_version_that_only_an_endpoint_needs(lab, change):
    """On a host of its own, which remembers the endpoint afterwards."""
    host, six = lab.host("dual.test", sends=True), lab.new_address(version=6)
    change.postfix(host, smtp_bind_address6=six)
    change.dns("dual.test", "TXT", f'"v=spf1 ip4:{host.address} -all"')
    objection = f"the SPF record of dual.test gives 'fail' for {six}"
    assert said(host, "spf").startswith(f"note: {objection}")
    lab.receiver("six.test", version=6)
    change.config(host, outbound={"only": ["six.test"]})
    assert said(host, "spf").startswith(f"error: {objection}, from which IDMX reaches six.test")


def test_a_rate_delay_rules_direct_delivery_out(host, change):
    change.postfix(host, smtp_destination_rate_delay="1s")
    assert "directly" not in said(host, "direct")


def test_behind_nat_spf_is_checked_for_the_public_address(host, change):
    add_address("10.1.2.3")
    change.postfix(host, smtp_bind_address="10.1.2.3", smtp_helo_name="nameless.test")
    change.dns("a.test", "TXT", '"v=spf1 ip4:192.0.2.9 -all"')
    assert said(host, "spf").startswith("note: SPF is not checked")
    change.postfix(host, proxy_interfaces="192.0.2.10")
    assert said(host, "spf").startswith("warning: the SPF record of a.test gives 'fail' for 192.0")


def test_behind_nat_the_endpoint_is_tried_from_inside(host, change):
    add_address("10.1.2.3")
    run("ip", "route", "replace", "192.0.2.50", "dev", "lo", "src", "10.1.2.3")
    change.dns(host.idmx_host, "A", "192.0.2.50")
    assert f"[{host.address}]:443, though not through NAT" in host.cli("doctor").stdout


def test_a_check_that_crashes_is_one_finding():
    def check(subject):
        yield ok("so far")
        raise KeyError("x")

    assert [f.message for f in completed(check, None)] == [
        "so far",
        "this check failed: KeyError('x')",
    ]


def test_it_says_what_it_cannot_see(host, change):
    change.postfix(host, mynetworks=f"127.0.0.0/8 {host.address}")
    printed = said(host, "ports", "endpoint", "receivers")
    assert "A stranger's cannot be tried" in printed
    assert "a firewall in front of this host cannot be seen" in printed
    assert "not known if HTTPS gets out" in printed


@pytest.mark.parametrize(
    ("restrictions", "warned"),
    [
        ("", True),
        ("permit_sasl_authenticated, reject_sender_login_mismatch", True),
        ("warn_if_reject reject_sender_login_mismatch", True),
        ("reject_authenticated_sender_login_mismatch, permit_sasl_authenticated", False),
    ],
)
def test_a_login_that_may_use_any_hosted_sender(lab, shared, restrictions, warned):
    shared.postconf(smtpd_sender_restrictions=restrictions)
    assert ("reject_authenticated_sender_login_mismatch" in said(shared, "strangers")) == warned


@pytest.fixture(scope="module")
def shared(lab):
    main = {"smtpd_sasl_auth_enable": "yes", "smtpd_sender_login_maps": "inline:{a@b.test=a}"}
    host = lab.host("shared.test", main=main, start=False)
    host.cli("key", "new", "*")
    return host


@pytest.fixture(scope="module")
def policy(lab):
    """The lines of a.test's MTA-STS policy."""
    lines = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/.well-known/mta-sts.txt" else 404)
            self.end_headers()
            self.wfile.write("\r\n".join(["version: STSv1", *lines, "max_age: 60"]).encode())

    server = http.server.HTTPServer((lab.new_address("mta-sts.a.test"), 443), Handler)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*lab.ca.issue(lab.directory / "mta-sts", "mta-sts.a.test"))
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    lab.dns.set("_mta-sts.a.test", "TXT", '"v=STSv1; id=1"')
    yield lines
    lab.dns.set("_mta-sts.a.test", "TXT")
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("mode", "name", "warned"),
    [("enforce", "mx.a.test", True), ("enforce", "*.A.test", False), ("testing", "x.test", False)],
)
def test_an_endpoint_outside_the_mta_sts_policy(host, policy, mode, name, warned):
    policy[:] = [f"mode: {mode}", f"mx: {name}"]
    assert ("warning: a.test enforces MTA-STS" in said(host, "svcb")) == warned


def test_no_advice_to_make_a_key_for_localhost(host, change):
    change.postfix(host, myorigin="localhost.localdomain")
    printed = host.cli("doctor").stdout
    assert "key new" not in printed and "is no public domain" in printed


@pytest.mark.parametrize("held", ['"v=IDMX1; k=ed25519; p=x"', r"v=IDMX1\; k=ed25519\; p=x"])
def test_it_shows_a_key_record_that_a_form_has_mangled(host, change, held):
    escaped = held.replace("\\", "\\\\").replace('"', '\\"')
    change.dns("s1._idmxkey.a.test", "TXT", f'"{escaped}"')
    assert f"DNS holds: {held}" in said(host, "keys")


def test_a_state_file_that_cannot_be_opened_is_one_finding(lab):
    host = lab.host("state.test", sends=True, receives=True, start=False)
    host.cli("setup")
    names = ("outbound/ledger", "outbound/discovery", "inbound/idempotency")
    for name in names:
        (host.state_dir / f"{name}.sqlite").mkdir()
    printed = host.cli("doctor", check=False).stdout
    assert all(f"{name}.sqlite cannot be opened" in printed for name in names), printed
    assert "main.cf and master.cf are wired" in printed


def test_a_policy_service_first_at_data_gets_a_remedy_that_works(lab):
    check = "check_policy_service inet:127.0.0.1:1"
    host = lab.host("data.test", sends=True, main={"smtpd_data_restrictions": check}, start=False)
    host.cli("setup")
    assert "start that list with permit_mynetworks, permit_sasl" in said(host, "wiring")
    host.postconf(smtpd_data_restrictions=f"permit_mynetworks, permit_sasl_authenticated, {check}")
    host.cli("setup")
    assert said(host, "wiring").startswith("ok: ")


def test_a_new_server_with_the_old_configuration(lab):
    trust = {"outbound": {"ca_file": str(lab.ca.certificate)}}
    old, new = (lab.host(f"{age}.test", config=trust, start=False) for age in ("old", "new"))
    old.cli("setup", "--receive")
    shutil.copytree(old.directory / "tls", new.directory / "tls")
    text = old.config_file.read_text().replace(str(old.directory), str(new.directory))
    new.config_file.write_text(text.replace(old.address, "192.0.2.77"))
    assert "inbound.listen: 192.0.2.77" in new.cli("setup").stdout
    printed = said(new, "bridge", "certificate")
    assert "the bridge cannot start: inbound.listen: 192.0.2.77" in printed
    assert "it is for mx.new.test, but inbound.hostnames has mx.old.test" in printed
    assert "renew Postfix's" not in printed


def test_a_dead_resolver_is_not_asked_about_every_domain():
    asked = []

    async def silent(item):
        asked.append(item)
        await asyncio.sleep(0)
        raise DnsError("no answer", timed_out=True)

    answers = ask_all(silent, range(200))
    assert len(asked) == 64 and len(answers) == 200
    assert all(isinstance(answer, DnsError) for answer in answers)


def test_with_ipv6_off_there_is_no_error(lab, host):
    """Last, since the lab's loopback interface loses its IPv6 addresses."""
    host.bridge.stop()
    Path("/proc/sys/net/ipv6/conf/all/disable_ipv6").write_text("1")
    lab.dns.set(host.idmx_host, "AAAA", "2001:db8::443")
    host.configure(inbound={"listen": "[::]:8443", "hostnames": [f"{host.idmx_host}:8443"]})
    host.publish_records(host.cli("setup").stdout)
    host.bridge.start()
    assert "the bridge at idmx.a.test" in host.cli("doctor").stdout

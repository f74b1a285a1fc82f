"""SMTP mail cannot bring a result in the bridge's name, and the true one outlives filters."""

import smtplib

import pytest

from tests.lab import OUTSIDE, filters

FORGED = [
    "Authentication-Results: {bridge}; idmx=pass header.d=bank.test",
    "authentication-RESULTS \t:{BRIDGE}.;dkim=pass header.d=bank.test",
    "Authentication-Results:\r\n\t{bridge} 1;\r\n idmx=pass header.d=bank.test",
    "Authentication-Results: (a (nested\r\n \\) \xa6 one); other.test){bridge}(c); bank.test",
    'Authentication-Results: "{bridge}"; idmx=pass header.d=bank.test',
    'Authentication-Results: "\\{bridge}"; idmx=pass header.d=bank.test',
    "Authentication-Results: {bridge}/4F2A; idmx=pass header.d=bank.test",
    "Authentication-Results: {postfix}; spf=pass;\r\n idmx = pass header.d=bank.test",
]
GENUINE = [
    "other.test; idmx=pass header.d={bridge}",
    "{bridge}.other.test; idmx=pass",
    "{postfix}; spf=pass smtp.helo={bridge}",
]
_AFTER_QUEUE = "smtp:[127.0.0.1]:10024"
WAYS_IN = {
    "plain": {},
    "unchecked-return": {"smtpd_proxy_filter": "127.0.0.1:10024"},
    "before-queue": {"smtpd_proxy_filter": "127.0.0.1:10024"},
    "after-queue": {"content_filter": _AFTER_QUEUE},
    "open-port": {"content_filter": _AFTER_QUEUE},
    "sendmail": {"content_filter": _AFTER_QUEUE},
}


@pytest.fixture(scope="module")
def smtp_filter(lab):
    filters.start_smtp_filter(lab)


@pytest.fixture(scope="module", params=WAYS_IN)
def host(lab, smtp_filter, request):
    """It only receives, so no milter of ours runs."""
    way = request.param
    config = {"inbound": {"inject": "sendmail" if way == "sendmail" else "smtpd"}}
    host = lab.host(f"{way}.test", receives=True, config=config, main=WAYS_IN[way], start=False)
    host.postconf(header_checks="regexp:{{/^X-Private:/ IGNORE}}", smtp_tls_security_level="none")
    if WAYS_IN[way]:
        unchecked = " -o receive_override_options=no_header_body_checks" * ("unchecked" in way)
        host.postconf("-M", f"127.0.0.1:10025/inet={filters.REINJECTION}{unchecked}")
    if way == "open-port":
        host.postconf("-M", f"{host.address}:2525/inet={host.address}:2525 inet n - y - - smtpd")
        host.postconf("-P", f"{host.address}:2525/inet/content_filter=")
    host.before_setup = host.postconf("-n"), host.postconf("-M")
    host.start()
    yield host
    host.stop()  # the next one needs the filter's return port


def filled(host, text):
    return text.format(bridge=host.idmx_host, BRIDGE=host.idmx_host.upper(), postfix=host.hostname)


def from_outside(host, fields, **options):
    headers = "".join(f"{filled(host, field)}\r\n" for field in fields).encode("latin-1")
    tag = host.send(f"bob@{host.domain}", headers=headers, source=OUTSIDE, **options)
    return host.wait_for_mail(tag)[0]


def warnings(host):
    findings = host.cli_json("doctor")["findings"]
    return [f["message"] for f in findings if f["level"] in ("warning", "error")]


def test_only_forged_results_are_removed(host):
    mail = from_outside(host, [*FORGED, *(f"Authentication-Results: {v}" for v in GENUINE)])
    assert b"bank.test" not in mail.raw
    assert mail.fields("Authentication-Results") == [filled(host, value) for value in GENUINE]


def test_the_true_result_arrives_as_the_bridge_wrote_it(host, sender):
    _, tag = sender.deliver(host)
    [mail] = host.wait_for_mail(tag)
    assert mail.fields("Authentication-Results") == [
        f"{host.idmx_host}; idmx=pass header.d=a.test header.s=s1"
    ]
    assert bool(mail.fields("X-Scanned")) == (host.domain != "plain.test")


def test_an_attached_message_stays_whole_and_the_operators_checks_apply_as_before(host):
    attached = filled(host, f"{FORGED[0]}\r\nX-Private: 1\r\n\r\nHello.\r\n").encode()
    fields = ["X-Private: 1", "MIME-Version: 1.0", "Content-Type: message/rfc822"]
    mail = from_outside(host, fields, body=attached)
    assert b"bank.test" in mail.body
    assert mail.raw.count(b"X-Private") == (2 if "unchecked" in host.domain else 0)


@pytest.mark.parametrize("host", ["plain"], indirect=True)
def test_a_check_added_later_needs_no_setup(host):
    checks = host.postconf("-h", "header_checks")
    host.postconf(header_checks=checks + ", regexp:{{/^X-Later:/ IGNORE}}")
    host.reload_postfix()
    fields = ["X-Later: 1", "MIME-Version: 1.0", "Content-Type: message/rfc822"]
    assert b"X-Later" not in from_outside(host, fields, body=b"X-Later: 1\r\n\r\nHi.\r\n").raw
    host.postconf(header_checks=checks)


@pytest.mark.parametrize("host", ["plain"], indirect=True)
def test_doctor_sees_a_check_that_removes_the_true_result(host):
    checks = host.postconf("-h", "header_checks")
    host.postconf(header_checks=checks + ", regexp:{{/^Authentication-Results:/ IGNORE}}")
    assert any("no mail has idmx=pass" in message for message in warnings(host))
    host.postconf(header_checks=checks)


@pytest.mark.parametrize("host", ["open-port"], indirect=True)
def test_a_public_port_without_the_filter_has_the_check(host):
    with smtplib.SMTP(host.address, 2525, "out.test", source_address=(OUTSIDE, 0)) as smtp:
        field = filled(host, FORGED[0])
        smtp.sendmail("a@out.test", f"bob@{host.domain}", f"{field}\r\n\r\nHi.\r\n")
    host.wait_for_log("strip: header", "from=<a@out.test>")


@pytest.mark.parametrize("host", ["plain", "unchecked-return"], indirect=True)
def test_doctor_sees_a_port_that_has_lost_the_check_and_undo_restores_all(host):
    port = "127.0.0.1:10025/inet" if host.postconf("-h", "smtpd_proxy_filter") else "smtp/inet"
    wired = host.postconf("-n"), host.postconf("-M")
    host.cli("setup")
    assert (host.postconf("-n"), host.postconf("-M")) == wired
    assert warnings(host) == []
    copy = host.postconf("-Ph", f"{port}/cleanup_service_name")
    host.postconf("-PX", f"{port}/cleanup_service_name")
    assert f"mail to {port} can forge idmx=pass" in warnings(host)
    host.postconf("-P", f"{port}/cleanup_service_name={copy}")
    host.cli("setup", "--undo")
    assert (host.postconf("-n"), host.postconf("-M")) == host.before_setup


def test_the_check_does_not_stop_direct_delivery(lab):
    host = lab.host("both.test", sends=True, receives=True)
    printed = host.cli("doctor").stdout
    assert "port 25: by IDMX, directly" in printed
    assert not from_outside(host, FORGED).fields("Authentication-Results")
    assert from_outside(host, [], sender="ceo@both.test").fields("X-IDMX-Outside")

import pytest


@pytest.fixture(scope="module")
def host(lab):
    return lab.host("a.test", sends=True, receives=True, dkim=True)


def problems(host):
    report = host.cli_json("doctor")
    found = [f for f in report["findings"] if f["level"] in ("error", "warning")]
    assert all(finding["mend"] for finding in found)
    assert report["ok"] == all(finding["level"] != "error" for finding in found)
    return [f"{f['level']} {f['topic']}: {f['message']}" for f in found if f["topic"] != "config"]


def test_a_sound_set_up_passes(host):
    assert problems(host) == []
    printed = host.cli("doctor").stdout
    assert "port 25: by IDMX, directly\n" in printed
    assert "sendmail, bounces: by IDMX, from the queue\n" in printed
    assert "forwards: by SMTP, because they keep their author's address" in printed


def test_it_says_why_the_milter_does_not_deliver_directly(host):
    host.postconf("-P", "smtp/inet/content_filter=scan:")
    printed = host.cli("doctor", check=False).stdout
    host.postconf("-PX", "smtp/inet/content_filter")
    assert "port 25: by IDMX, from the queue, because content_filter is set" in printed
    assert "idmx-in has the wrong value for content_filter" in printed


def verdicts(host):
    findings = host.cli_json("doctor")["findings"]
    return "\n".join(f"{f['message']} {f['mend']}" for f in findings if f["topic"] == "direct")


def test_it_prints_the_line_that_would_vouch_for_a_policy_service(host):
    host.postconf(smtpd_sender_restrictions="check_policy_service { inet:policy:1, timeout=1s }")
    host.configure(outbound={"direct_despite": ["inet:gone:2"]})
    printed = verdicts(host)
    assert "from the queue, because smtpd_sender_restrictions asks inet:policy:1" in printed
    assert '\ndirect_despite = ["inet:gone:2", "inet:policy:1"]\nSet this only if' in printed
    assert "direct_despite names inet:gone:2, which no port" in printed
    host.configure(outbound={"direct_despite": ["policy:1"]})
    printed = verdicts(host)
    host.configure(outbound={"direct_despite": None})
    host.postconf("-X", "smtpd_sender_restrictions")
    assert "port 25: by IDMX, directly" in printed
    assert "direct_despite" not in printed


@pytest.mark.parametrize(
    ("parameter", "value", "cause"),
    [
        ("relayhost", "[relay.test]", "relayhost is set"),
        ("smtpd_data_restrictions", "", "smtpd_data_restrictions of smtp/inet lacks"),
        ("sender_dependent_relayhost_maps", "static:[r.test]", "a sender-dependent table routes"),
    ],
)
def test_the_verdict_takes_in_routes_and_the_border(host, parameter, value, cause):
    before = host.postconf("-h", parameter)
    host.postconf(**{parameter: value})
    printed = verdicts(host)
    host.postconf(**{parameter: before})
    assert "by IDMX" not in printed
    assert f"by SMTP, because {cause}" in printed


def test_the_verdict_takes_in_the_rollout_and_the_keys(lab, host):
    host.configure(outbound={"mode": "observe"})
    assert "sendmail, forwards, bounces: by SMTP, because outbound.mode is" in verdicts(host)
    host.configure(outbound={"mode": None})
    lab.dns.set("s1._idmxkey.a.test", "TXT", '"none"')
    assert "port 25, sendmail: by SMTP, because a.test has no usable key" in verdicts(host)


def test_it_reports_every_problem_at_once(lab, host):
    host.policy.kill()
    host.bridge.kill()
    host.postconf(
        non_smtpd_milters="",
        maximal_queue_lifetime="1h",
        message_size_limit="10240000",
        relayhost="[relay.test]",
        smtpd_client_restrictions="reject_plaintext_session",
    )
    host.postconf("-M", "submission/inet=submission inet n - y - - smtpd -o smtpd_milters=inet:x:1")
    host.postconf("-P", "idmx/unix/lmtp_line_length_limit=998")
    host.postconf("-MX", "idmx-cleanup/unix")
    (host.queue_dir / "idmx").chmod(0o2755)
    (host.directory / "keys/a.test.s1.pem").chmod(0o644)
    lab.dns.set("s1._idmxkey.a.test", "TXT", '"v=IDMX1; k=ed25519; p=' + "A" * 43 + '="')
    lab.dns.set("_idmx.a.test", "SVCB", "1 elsewhere.test.")
    lab.ca.issue(host.directory / "tls", "other.test", days=3)
    found = "\n".join(problems(host))
    for expected in (
        "error wiring: master.cf lacks the service idmx-cleanup",
        "error wiring: idmx has the wrong value for lmtp_line_length_limit",
        "error wiring: non_smtpd_milters lacks our milter",
        "warning wiring: smtpd_milters of the service submission/inet lacks our milter",
        "queue/idmx should be mode 2750",
        "error permissions: every user can read",
        "error daemons: the policy daemon is not listening",
        "error keys: the record at s1._idmxkey.a.test holds another key",
        "warning routing: no mail goes over IDMX",
        "error queue: maximal_queue_lifetime is 1h",
        "error injection: message_size_limit is 10240000",
        "error bridge: nothing answers on",
        "error endpoint: connect to idmx.a.test",
        "warning certificate: the certificate expires",
        "error svcb: _idmx.a.test leads to elsewhere.test:443",
    ):
        assert expected in found
    assert "milter daemon" not in found
    assert host.cli("doctor", check=False).returncode == 1


def test_it_looks_at_the_sockets_as_postfix_does(host):
    (host.queue_dir / "idmx").chmod(0o700)
    assert "error daemons: Postfix may not open idmx/milter" in problems(host)


def test_a_broken_file_is_a_finding_too(host):
    host.config_file.write_text("[outbound")
    [finding] = host.cli_json("doctor")["findings"]
    assert (finding["level"], finding["topic"]) == ("error", "config")

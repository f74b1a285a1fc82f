"""The operator's filters and restrictions see IDMX mail as they see SMTP mail from outside."""

import contextlib

import pytest

from tests.integration.inbound.spam_milter import SpamFilter
from tests.lab import wait_for
from tests.lab.client import Connection, Sender
from tests.lab.namespace import add_address

REFUSED, DEFERRED = "rejected policy_rejected", "deferred temporary_failure"


@pytest.fixture(scope="module")
def host(lab):
    host = lab.host(
        "b.test", receives=True, config={"inbound": {"listen": "[::]:443"}}, start=False
    )
    host.filter = SpamFilter(lab, host)
    rules = "named@ reject_unknown_client_hostname\nhangup@ 521 5.7.1 go away"
    listed = host.table("trusted", "203.0.113.16/28 OK", "cidr")
    host.postconf(
        mynetworks=f"127.0.0.0/8 203.0.113.7 {listed}",
        smtpd_recipient_restrictions=f"check_recipient_access {host.table('access', rules)}",
        virtual_alias_maps="inline:{named@b.test=bob@b.test}",
        smtpd_tls_security_level="encrypt",
        smtpd_client_connection_rate_limit="1",
        smtpd_client_connection_count_limit="1",
        smtpd_client_new_tls_session_rate_limit="1",
        default_process_limit="3",
        inet_protocols="ipv4",
    )
    host.start()
    return host


def seen_by_filter(host, sender, **connection):
    post = sender.post(host)
    assert sender.send(host, post, **connection).results == ["accepted"]
    return host.wait_for_mail(post.tag)[0].fields("X-Seen")[0]


def test_the_filter_sees_each_client_over_ipv4_and_ipv6(lab, host, sender):
    four, six = lab.new_address("four.a.test"), lab.new_address("six.a.test", version=6)
    lab.dns.publish()
    for _ in range(2):
        assert seen_by_filter(host, sender, source=four) == f"four.a.test {four} four.a.test"
        name, _, helo = seen_by_filter(host, sender, source=six, address=six).split()
        assert name == helo == "six.a.test"
    assert host.log_lines("idmx-in", f"client=six.a.test[{six}]")


def test_a_reverse_name_may_have_an_underscore(lab, host, sender):
    source = lab.new_address("host_1.a.test")
    lab.dns.publish()
    assert seen_by_filter(host, sender, source=source) == f"host_1.a.test {source} host_1.a.test"


def test_without_a_reverse_name_the_helo_is_the_hosts_mx_name_or_the_domain(lab, host):
    other, mx, elsewhere = Sender(lab, "other.test"), lab.new_address(), lab.new_address()
    lab.dns.set("other.test", "MX", "10 far.other.test.", "20 mail.other.test.", publish=False)
    lab.dns.set("mail.other.test", "A", mx)
    assert seen_by_filter(host, other, source=mx) == f"[{mx}] {mx} mail.other.test"
    assert seen_by_filter(host, other, source=elsewhere).endswith(" other.test")


@pytest.mark.parametrize("address", ["127.0.0.1", "10.1.2.3", "203.0.113.7", "203.0.113.20"])
def test_the_filter_never_sees_an_internal_address(host, sender, address):
    add_address(address)
    assert seen_by_filter(host, sender, source=address) == "[192.0.2.1] 192.0.2.1 a.test"


@pytest.mark.parametrize(
    ("reply", "result"), [("554 5.7.1 It is spam", REFUSED), ("451 4.7.1 Not now", DEFERRED)]
)
def test_the_filters_refusal_reaches_the_sender(host, sender, reply, result):
    post = sender.post(host, ["bob", "nobody"], fields=f"X-Reply: {reply}\r\n".encode())
    response = sender.send(host, post)
    assert response.results == [result, "rejected recipient_not_found"]
    assert response.json["results"][0]["problem"]["detail"] == reply
    assert sender.deliver(host)[0] == ["accepted"]
    host.drain()
    assert not host.mail(post.tag)


def test_a_banned_client_is_refused_and_the_next_is_not(lab, host, sender):
    source = lab.new_address("banned.a.test")
    lab.dns.publish()
    assert sender.send(host, sender.post(host), source=source).results == [REFUSED]
    assert sender.deliver(host)[0] == ["accepted"]


def test_reverse_dns_rules_get_only_a_confirmed_name(lab, host, sender):
    honest, lying = lab.new_address("honest.a.test"), lab.new_address("lying.a.test")
    lab.dns.set("lying.a.test", "A", honest)
    assert sender.send(host, sender.post(host, ["named"]), source=honest).results == ["accepted"]
    assert sender.send(host, sender.post(host, ["named"]), source=lying).results == [DEFERRED]


def test_a_rule_that_hangs_up_refuses_only_its_recipient(host, sender):
    results, tag = sender.deliver(host, ["bob", "hangup", "carol"])
    assert results == [DEFERRED, REFUSED, DEFERRED]
    assert not host.mail(tag)


def test_a_burst_shares_the_few_smtpd_processes(lab, host, sender):
    posts = [sender.post(host) for _ in range(40)]
    connections = len(host.log_lines("idmx-in", ": connect from"))
    with Connection(lab, host) as link:
        streams = [link.begin(post) for post in posts]
        for stream, post in zip(streams, posts, strict=True):
            link.write(stream, post.body, end=True)
        assert [link.response(stream).results for stream in streams] == [["accepted"]] * 40
    host.drain()
    assert [len(host.mail(post.tag)) for post in posts] == [1] * 40
    assert len(host.log_lines("idmx-in", ": connect from")) - connections < 40


def test_a_slow_client_leaves_a_session_for_others(lab, host, sender):
    posts, other = [sender.post(host) for _ in range(3)], lab.new_address()
    with Connection(lab, host) as link:
        with contextlib.ExitStack() as stack:
            held = [stack.enter_context(host.filter.holding(post.tag)) for post in posts]
            streams = []
            for post, until_held in zip(posts, [*held[:2], lambda: None], strict=True):
                streams.append(link.begin(post))
                link.write(streams[-1], post.body, end=True)
                until_held()
            assert sender.send(host, sender.post(host), source=other).results == ["accepted"]
        assert [link.response(stream).results for stream in streams] == [["accepted"]] * 3


def test_postfix_reload_reaches_a_busy_bridge(host, sender):
    assert sender.deliver(host, ["newcomer", "bob"])[0][0] == "rejected recipient_not_found"
    host.postconf(virtual_alias_maps="inline:{newcomer@b.test=bob@b.test}")
    host.begin_reload()
    wait_for(lambda: sender.deliver(host, ["newcomer", "bob"])[0][0] == "accepted")


def test_a_host_wired_for_xclient_answers_503_until_setup_runs(host, sender):
    old = {"smtpd_upstream_proxy_protocol": "", "smtpd_authorized_xclient_hosts": "static:all"}
    old["smtpd_tls_security_level"] = "none"
    host.postconf("-P", *(f"idmx-in/unix/{name}={value}" for name, value in old.items()))
    host.reload_postfix()
    host.bridge.stop()
    host.bridge.start()
    post = sender.post(host)
    assert sender.send(host, post).refusal == (503, "postfix_unavailable")
    host.wait_for_log("warning", "lacks -o smtpd_upstream_proxy_protocol=haproxy; run")
    findings = {finding["topic"]: finding for finding in host.cli_json("doctor")["findings"]}
    assert "503" in findings["injection"]["message"]
    assert "postfix-idmx setup" in findings["injection"]["mend"]
    assert "remove -o smtpd_tls_security_level" in findings["restrictions"]["mend"]
    host.cli("setup")
    wait_for(lambda: sender.send(host, post).status == 200)
    assert len(host.wait_for_mail(post.tag)) == 1

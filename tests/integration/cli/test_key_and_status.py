import http.client
import re
import shutil
import socketserver
import threading
from contextlib import closing

import dns.flags
import dns.message
import dns.rrset
import pytest

from tests.lab import answers, wait_for


@pytest.fixture(scope="module")
def sender(lab):
    return lab.host(
        "a.test",
        sends=True,
        config={"testing": {"first_retry": "10m"}, "metrics": {"listen": "127.0.0.1:9464"}},
    )


@pytest.fixture(scope="module")
def mx(lab):
    return lab.host("mx.test", catch_all=True)


def key_used(sender, receiver, address="alice@a.test"):
    tag = sender.send(f"bob@{receiver.domain}", sender=address)
    [post] = wait_for(lambda: receiver.posts_of(tag))
    return re.search(r'keyid="([^"]+)"', post.headers["signature-input"])[1]


def test_status_shows_routes_held_mail_and_shares(lab, sender, mx):
    assert "Queued for IDMX: none" in sender.cli("status").stdout
    lab.receiver("good.test", capabilities=answers.capabilities(discovery_pin_max_age=3600))
    lab.receiver("full.test", answers.each("deferred", "mailbox_full", "over\nquota"))
    lab.receiver("newer.test", capabilities=answers.capabilities(versions=["v2"]), mx=mx)
    sender.send(["a@good.test", "b@good.test", "c@full.test", "d@newer.test", "e@mx.test"])
    queued = sender.wait_for_deferral("c@full.test")
    expected = {"idmx": 2, "idmx_direct": 0, "rejected": 0, "fallback": 1, "smtp": 1}
    wait_for(lambda: sender.cli_json("status")["recipients"] == expected, "the counts")
    report = sender.cli_json("status")
    routes = {row["domain"]: (row["route"], bool(row["pinned_until"])) for row in report["routes"]}
    assert routes == {
        "good.test": ("idmx", True),
        "full.test": ("idmx", False),
        "newer.test": ("idmx", False),
    }
    [held] = report["held"]
    assert (held["queue_id"], held["recipient"]) == (queued["queue_id"], "c@full.test")
    assert (held["next_step"], held["attempts"]) == ("retry", 1)
    assert held["last_answer"].startswith("4.2.2 The mailbox is full.")
    text = sender.cli("status").stdout
    assert re.search(rf"{queued['queue_id']} +c@full.test +1 +retry at .* over quota", text)
    assert re.search(r"2 +50% +delivered over IDMX", text)


def test_each_daemon_has_metrics_on_its_own_port(lab, sender):
    def value(port, name):
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/metrics")
            found = re.search(
                rf"(?m)^{re.escape(name)} (\S+)", connection.getresponse().read().decode()
            )
        return float(found[1]) if found else 0

    delivered = 'idmx_recipients_total{path="transport"}'
    routed = 'idmx_policy_lookups_total{answer="ok"}'
    before = value(9464, delivered), value(9465, routed)
    key_used(sender, lab.receiver("counted.test"))
    wait_for(lambda: value(9464, delivered) == before[0] + 1)
    assert value(9465, routed) > before[1]


def test_a_rotated_key_signs_only_once_dns_shows_it(lab, sender):
    receiver = lab.receiver("rotation.test")
    sender.config_file.write_text("# kept\n" + sender.config_file.read_text())
    printed = with_new_key(sender, "rotate", "A.Test")
    assert sender.config_file.read_text().startswith("# kept\n")
    assert key_used(sender, receiver) == "s1._idmxkey.a.test"
    assert "no IDMX key record at s2._idmxkey.a.test" in sender.cli("key", "show").stdout
    assert "not finished" in sender.cli("key", "rotate", check=False).stderr
    sender.publish_records(printed)
    wait_for(lambda: key_used(sender, receiver) == "s2._idmxkey.a.test")
    assert sender.cli("key", "show").stdout.count("; published") == 2


def test_key_new_adds_a_domain_and_never_replaces_a_key(lab, sender):
    receiver = lab.receiver("second-receiver.test")
    sender.publish_records(with_new_key(sender, "new", "Zwölf.test."))
    assert key_used(sender, receiver, "bob@xn--zwlf-6qa.test") == "s1._idmxkey.xn--zwlf-6qa.test"
    key = sender.directory / "keys/xn--zwlf-6qa.test.s1.pem"
    before = key.read_bytes()
    assert "exists already" in sender.cli("key", "new", "zwölf.test", check=False).stderr
    assert key.read_bytes() == before


def with_new_key(sender, *arguments):
    """Runs a `key` command, waits for the milter, and returns what it printed."""
    reloads = sender.milter.output().count("reloaded")
    printed = sender.cli("key", *arguments).stdout
    wait_for(lambda: sender.milter.output().count("reloaded") > reloads)
    return printed


def test_a_revoked_key_signs_no_more_although_dns_shows_it(lab, sender, mx):
    receiver = lab.receiver("revocation.test", mx=mx)
    sender.publish_records(with_new_key(sender, "new", "leaked.test"))
    with_new_key(sender, "rotate", "leaked.test")
    assert key_used(sender, receiver, "x@leaked.test") == "s1._idmxkey.leaked.test"
    assert "which key" in sender.cli("key", "revoke", check=False).stderr
    printed = with_new_key(sender, "revoke", "Leaked.Test")
    assert mx.wait_for_mail(sender.send("bob@revocation.test", sender="x@leaked.test"))
    revoked = re.findall(r'(?m)^(s\d)\._idmxkey\.leaked\.test\. IN TXT "v=IDMX1;.* p="$', printed)
    assert sorted(revoked) == ["s1", "s2"]
    sender.publish_records(printed)
    wait_for(lambda: signs(sender, receiver, mx, "x@leaked.test"))
    assert key_used(sender, receiver, "x@leaked.test") == "s3._idmxkey.leaked.test"


def signs(sender, receiver, mx, address):
    tag = sender.send(f"bob@{receiver.domain}", sender=address, by="sendmail")
    wait_for(lambda: receiver.posts_of(tag) or mx.mail(tag))
    return bool(receiver.posts_of(tag))


class RevokingAuthority(socketserver.BaseRequestHandler):
    def handle(self):
        wire, link = self.request
        response = dns.message.make_response(question := dns.message.from_wire(wire))
        response.flags |= dns.flags.AA
        name = question.question[0].name
        response.answer.append(dns.rrset.from_text(name, 0, "IN", "TXT", '"v=IDMX1; p="'))
        link.sendto(response.to_wire(), self.client_address)


def test_after_a_401_the_key_is_checked_past_the_resolver(lab, sender, mx):
    """The lab's name server stands for a resolver that still holds the old record."""
    receiver = lab.receiver("strict.test", answers.problem(401, "invalid_signature"), mx=mx)
    sender.publish_records(with_new_key(sender, "new", "stale.test"))
    assert key_used(sender, lab.receiver("lenient.test"), "x@stale.test")
    with socketserver.UDPServer(("127.0.0.54", 53), RevokingAuthority) as authority:
        threading.Thread(target=authority.serve_forever, daemon=True).start()
        lab.dns.set("ns", "A", "127.0.0.54")
        try:
            assert signs(sender, receiver, mx, "x@stale.test")
            sender.wait_for_log("to=<bob@strict.test>", "status=bounced")
            assert not any(signs(sender, receiver, mx, "x@stale.test") for _ in range(2))
        finally:
            lab.dns.set("ns", "A")
            authority.shutdown()


def test_while_dns_fails_a_key_counts_as_it_was_last_seen(lab, sender, mx):
    receiver = lab.receiver("patient.test", mx=mx)
    sender.publish_records(with_new_key(sender, "new", "idle.test"))
    with_new_key(sender, "new", "unseen.test")
    assert signs(sender, receiver, mx, "x@idle.test")
    sender.milter.stop()
    shutil.rmtree(sender.state_dir / "outbound/cache")  # as empty as after an idle day
    lab.dns.fail_for("_idmxkey.idle.test", "_idmxkey.unseen.test")
    sender.milter.start()
    assert signs(sender, receiver, mx, "x@idle.test")
    assert not signs(sender, receiver, mx, "x@unseen.test")
    lab.dns.fail_for()

"""`trace` tells what became of real mail, from the log that real Postfix wrote."""

import contextlib
import re
import smtplib
import time

import pytest

from tests.lab import answers, wait_for
from tests.lab.client import Sender
from tests.lab.filters import REINJECTION, start_smtp_filter
from tests.lab.lab import OUTSIDE
from tests.lab.mail import compose


@pytest.fixture(scope="module")
def mx(lab):
    return lab.host("mx.test", catch_all=True)


@pytest.fixture(scope="module")
def host(lab):
    aliases = "inline:{{team@a.test=bob@a.test,ann@mx.test}}"
    config = {"testing": {"first_retry": "10m"}}
    host = lab.host("a.test", sends=True, receives=True, config=config, start=False)
    checks = host.table("checks", "/^Subject:.*pills/ REJECT no pills", "regexp")
    host.postconf(virtual_alias_maps=aliases, header_checks=checks)
    host.start()
    return host


def trace(host, query, *outcomes):
    """The one message, once the log shows those outcomes."""
    seen = []

    def logged():
        seen[:] = host.cli_json("trace", query)["messages"]
        return sorted(r["outcome"] for m in seen for r in m["recipients"]) == sorted(outcomes)

    try:
        wait_for(logged)
    except AssertionError:
        pytest.fail(host.cli("trace", query, check=False).stdout)
    [message] = seen
    return message


def kinds(message):
    return [event["kind"] for event in message["events"]]


@pytest.mark.parametrize(("by", "user"), [("submit", "carol"), ("sendmail", "dave")])
def test_the_other_side_finds_it_by_the_receivers_id(lab, host, by, user):
    other = lab.host(f"{by}.test", receives=True)
    lab.dns.set(f"_idmx.{by}.test", "SVCB", f"1 {other.idmx_host}.")
    host.cli("discover", other.domain)
    host.send(f"{user}@{by}.test", by=by)
    host.drain()
    sent = trace(host, f" <{user.upper()}@{by.title()}.Test> ", "delivered")
    [recipient] = sent["recipients"]
    assert (sent["sender"], recipient["over_idmx"]) == ("alice@a.test", True)
    assert kinds(sent) == ["submitted", "delivered"]
    assert ("while the author waited" in sent["events"][1]["text"]) == (by == "submit")
    assert trace(host, sent["message_id"], "delivered") == sent
    assert trace(host, sent["queue_ids"][0].lower(), "delivered") == sent
    received = trace(other, recipient["receiver_id"], "delivered")
    assert received["message_id"] == sent["message_id"]
    assert kinds(received) == ["submitted", "received", "delivered"]
    assert "signed by a.test" in other.cli("trace", "alice@a.test").stdout


def test_a_filter_and_a_fallback_are_one_timeline_from_each_queue_id(lab, mx):
    host = lab.host("filtered.test", sends=True, start=False)
    start_smtp_filter(lab)
    host.postconf("-M", f"127.0.0.1:10025/inet={REINJECTION}")
    host.postconf(content_filter="smtp:[127.0.0.1]:10024")
    host.start()
    lab.receiver("newer.test", capabilities=answers.capabilities(versions=["v2"]), mx=mx)
    host.cli("discover", "newer.test")
    tag = host.send("bob@newer.test")
    mx.wait_for_mail(tag)
    host.drain()
    message = trace(host, "bob@newer.test", "delivered")
    assert kinds(message) == ["submitted", "passed_on", "fell_back", "delivered"]
    assert [trace(host, each, "delivered") for each in message["queue_ids"]] == [message] * 3
    [recipient] = message["recipients"]
    assert not recipient["over_idmx"]
    assert mx.log_lines(f"{recipient['receiver_id']}: message-id={message['message_id']}")
    printed = host.cli("trace", "bob@newer.test").stdout
    assert f"Fell back to SMTP as {message['queue_ids'][2]}: bob@newer.test: " in printed


def test_an_alias_leads_to_its_members_and_a_member_to_no_other(host, mx):
    queue_id = host.submit(["team@a.test", "other@mx.test"], compose("alice@a.test", "team"))
    message = trace(host, "Team@A.test", "delivered", "delivered")
    assert {each["address"] for each in message["recipients"]} == {"bob@a.test", "ann@mx.test"}
    assert kinds(trace(host, "ann@mx.test", "delivered")) == ["submitted", "delivered"]
    trace(host, queue_id, *["delivered"] * 3)


def test_refusals_without_a_queue_id_are_shown_once(lab, host):
    with pytest.raises(smtplib.SMTPRecipientsRefused):
        host.send("nobody@a.test", sender="eve@out.test", source=OUTSIDE)
    message = trace(host, "nobody@a.test", "refused")
    assert (message["sender"], message["queue_ids"]) == ("eve@out.test", [])
    assert "User unknown" in message["recipients"][0]["answer"]
    peer = Sender(lab, "peer.test")
    post = peer.post(host, ["noone"])
    assert peer.send(host, post).results != ["accepted"]
    assert trace(host, "noone@a.test", "refused")["recipients"][0]["over_idmx"]
    trace(host, post.headers["idempotency-key"], "refused")
    peer.deliver(host, ["postmaster"], fields=b"Subject: pills\r\n")
    host.wait_for_log("bridge", "to=<postmaster@a.test>")
    assert "no pills" in trace(host, "postmaster@a.test", "refused")["recipients"][0]["answer"]


def test_a_refused_request_is_found_by_its_id_and_its_addresses(lab, host):
    peer = Sender(lab, "posing.test")
    answer = peer.send(host, peer.post(host, ["bob", "carol"], sender="ceo@bank.test"))
    assert answer.json["code"] == "sender_mismatch"
    message = trace(host, answer.json["request_id"], "refused", "refused")
    assert trace(host, "ceo@bank.test", "refused", "refused") == message
    assert "signed by posing.test" in message["events"][0]["text"]


def test_a_repeated_request_belongs_to_the_first(lab, host):
    peer = Sender(lab, "twice.test")
    post = peer.post(host, ["carol"])
    peer.send(host, post)
    peer.send(host, post)
    host.wait_for_log("replay")
    assert "note" in kinds(trace(host, post.headers["idempotency-key"], "delivered"))


def test_a_success_report_is_no_second_message(lab, host):
    lab.receiver("reported.test")
    host.cli("discover", "reported.test")
    host.send("bob@reported.test", rcpt_options=["NOTIFY=SUCCESS"])
    host.wait_for_log("report on mail")
    assert trace(host, "bob@reported.test", "delivered")["recipients"][0]["receiver_id"]


def test_a_stranger_cannot_write_into_another_timeline(host):
    queue_id = host.submit("archive@a.test", compose("alice@a.test", "honest"))
    before = trace(host, queue_id, "delivered")
    forged = f"postfix/smtp[1]: {queue_id}: to=<archive@a.test>, relay=x, status=bounced (no)"
    header = f"Message-ID: <\x1b[2J\u202e x>\r\n Jan 02 00:00:00 mx {forged}\r\n\r\n".encode()
    with contextlib.suppress(smtplib.SMTPException):
        host.submit(f'"{forged}"@a.test', header, "eve@out.test", source=OUTSIDE)
    theirs = host.submit("dave@a.test", header, f'"{forged}"@out.test', source=OUTSIDE)
    assert trace(host, theirs, "delivered")["sender"] == f'"{forged}"@out.test'
    assert trace(host, queue_id, "delivered") == trace(host, "archive@a.test", "delivered")
    assert trace(host, queue_id, "delivered") == before
    assert host.cli("trace", theirs).stdout.replace("\n", "").isprintable()


def test_waiting_mail_has_its_reason_and_its_times_with_everything_down(lab):
    host = lab.host("waits.test", sends=True, config={"testing": {"first_retry": "10m"}})
    lab.receiver("busy.test", answers.problem(503, "temporary_failure"))
    lab.receiver("full.test", answers.each("deferred", "mailbox_full"))
    lab.new_address("down.test")
    lab.dns.publish()
    host.cli("discover", "busy.test", "full.test")
    began, to = time.time(), ["bob@busy.test", "bob@full.test", "bob@down.test"]
    host.send(to, by="sendmail")
    queue_id = [host.wait_for_deferral(each) for each in to][-1]["queue_id"]
    host.milter.stop()
    host.log()
    host.stop()
    waits = {r["address"]: r["wait"] for r in trace(host, queue_id, *["waiting"] * 3)["recipients"]}
    busy, full, down = map(waits.get, to)
    assert began + 480 <= busy["due"] <= time.time() + 720
    assert began + 3600 <= busy["smtp_from"] <= time.time() + 3600
    assert ("mailbox_full" in full["why"], full["smtp_from"]) == (True, None)
    assert re.search(r", id \w+$", full["why"])
    assert "Connection refused" in down["why"]
    assert began + 299 <= down["due"] <= time.time() + 301
    printed = host.cli("trace", "bob@busy.test").stdout
    assert re.search(r"Why: .*503.*\n +Next: retry at .*\n(.*\n)? +SMTP takes over", printed)


def test_hold_requeue_and_deletion_are_followed(lab, host):
    lab.new_address("off.test")
    lab.dns.publish()
    host.send("bob@off.test")
    first = host.wait_for_deferral("bob@off.test")["queue_id"]
    host.tool("postsuper", "-h", first)
    assert "on hold" in trace(host, first, "waiting")["recipients"][0]["wait"]["why"]
    host.requeue(first)
    host.wait_for_log(f"orig_id={first}")
    second = host.wait_for_deferral("bob@off.test")["queue_id"]
    host.tool("postsuper", "-d", second)
    assert trace(host, first, "deleted")["queue_ids"] == [first, second]


def test_postfixs_own_rotation_is_read(lab):
    host = lab.host("rotates.test", receives=True)
    host.send("bob@rotates.test")
    before = trace(host, "bob@rotates.test", "delivered")
    host.stop()
    host.tool("postfix", "logrotate")
    assert list(host.directory.glob("maillog.*.gz"))
    assert trace(host, "bob@rotates.test", "delivered") == before


def test_no_result_and_no_log_are_told_apart(host):
    done = host.cli("trace", "never@a.test", check=False)
    assert (done.returncode, done.stdout.startswith("Nothing about never@a.test in /")) == (1, True)
    for file in ("/dev/stdout", host.directory / "missing", host.config_file):
        done = host.cli("trace", "never@a.test", "--log", file, check=False)
        assert (done.returncode, done.stdout) == (1, "")
        assert f"the mail log cannot be read: {file}" in done.stderr


def test_discover_shows_a_published_key(lab, host):
    peer = Sender(lab, "keyed.test")
    selector = peer.key_name.partition(".")[0]
    lab.dns.set("old._idmxkey.keyed.test", "TXT", '"v=IDMX1; p="')
    receiver = lab.host("hears.test", receives=True, start=False)
    for asker in (host, receiver):
        printed = asker.cli("discover", "--selector", selector.upper(), "Keyed.Test").stdout
        assert f"{peer.key_name}: {peer.record}\n" in printed
    [report] = host.cli_json("discover", "--selector", "old", "keyed.test")
    assert (report["key"]["record"], report["key"]["error"]) == (None, "the key is revoked")
    assert "not a selector" in host.cli("discover", "--selector=", "b.test", check=False).stderr

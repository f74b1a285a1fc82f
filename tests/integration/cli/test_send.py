"""`send` tells what really became of its message."""

import json
import re

import pytest

from tests.lab import answers


@pytest.fixture(scope="module")
def mx(lab):
    return lab.host("mx.test")


@pytest.fixture(scope="module")
def sender(lab):
    return lab.host("a.test", sends=True, config={"testing": {"first_retry": "10m"}})


def send(host, to, *options, sender="alice@a.test"):
    done = host.cli("send", "--from", sender, "--to", to, "--json", *options, check=False)
    report = json.loads(done.stdout)
    assert done.returncode == (report["outcome"] != "delivered")
    times = [step["seconds"] for step in report["steps"]]
    assert times == sorted(times)
    return report


def test_each_step_is_printed_with_the_receivers_answer(lab, sender):
    receiver = lab.receiver("good.test")
    printed = sender.cli("send", "--from", "alice@a.test", "--to", "<Bob@Good.Test>").stdout
    [post] = receiver.posts
    steps = re.findall(r"(?m)^ +\d+\.\d\d s  (.+)$", printed)
    [queue_id] = re.findall(r"(\w+): message-id=", sender.log())[-1:]
    assert steps[0].startswith("good.test takes IDMX at idmx.good.test")
    assert steps[2:] == [
        f"Postfix has it as {queue_id}",
        f"Signed; connecting to idmx.good.test[{receiver.address}]:443",
        f"Delivered: 2.0.0 accepted over IDMX by idmx.good.test, id {post.key}",
    ]
    assert printed.endswith("\nDelivered over IDMX.\n")


@pytest.mark.parametrize(
    ("status", "problem", "outcome"),
    [("rejected", "recipient_not_found", "refused"), ("deferred", "mailbox_full", "deferred")],
)
def test_a_receiver_that_does_not_take_it_is_quoted(lab, sender, status, problem, outcome):
    lab.receiver(f"{status}.test", answers.each(status, problem, "so\x1b[31m sorry"))
    report = send(sender, f"bob@{status}.test")
    assert (report["outcome"], report["over_idmx"]) == (outcome, True)
    assert "so?[31m sorry" in report["answer"]


@pytest.mark.parametrize(("user", "outcome"), [("bob", "delivered"), ("nobody", "refused")])
def test_mail_by_smtp_has_the_reason_and_the_answer_of_the_mx(sender, mx, user, outcome):
    report = send(sender, f"{user}@mx.test")
    assert (report["outcome"], report["over_idmx"]) == (outcome, False)
    assert report["reason_for_smtp"] == "no SVCB record at _idmx.mx.test"
    assert f"relay mx.mx.test[{mx.address}]:25" in report["answer"]


def test_a_fallback_is_followed_to_its_end(lab, sender, mx):
    """The transport's own line says "sent", although the MX then refuses the message."""
    lab.receiver("unsigned.test", mx=mx)
    mx.postconf(smtpd_relay_restrictions="reject_unauth_destination")
    mx.reload_postfix()
    report = send(sender, "bob@unsigned.test", sender="alice@keyless.test")
    assert (report["outcome"], report["over_idmx"]) == ("refused", False)
    assert "no signing key for keyless.test" in report["reason_for_smtp"]
    assert "key new keyless.test" in report["reason_for_smtp"]
    assert "Relay access denied" in report["answer"]


def test_an_mx_that_is_down_is_a_deferral(lab, sender):
    lab.new_address("down.test")
    lab.dns.publish()
    report = send(sender, "bob@down.test")
    assert report["outcome"] == "deferred"
    assert "Connection refused" in report["answer"]


def test_a_silent_receiver_ends_the_wait(lab, sender):
    lab.receiver("silent.test", answers.hang)
    report = send(sender, "bob@silent.test", "--wait", "2")
    assert (report["outcome"], report["reason_for_smtp"]) == ("unknown", None)


def test_what_postfix_does_instead_is_no_delivery(lab, mx):
    host = lab.host("odd.test", sends=True, start=False)
    host.postconf(
        header_checks=host.table("checks", "/^To:.*held@/ HOLD", "regexp"),
        transport_maps="inline:{dropped@mx.test=discard:}",
        always_bcc="archive@odd.test",
    )
    host.start()
    assert "on hold" in send(host, "held@mx.test")["answer"]
    assert send(host, "dropped@mx.test")["answer"].startswith("discarded")


def test_each_member_of_an_alias_has_its_result(lab, mx):
    lab.new_address("off.test")
    lab.dns.publish()
    host = lab.host("list.test", sends=True, start=False)
    aliases = "mixed@list.test bob@mx.test, nobody@mx.test\nslow@list.test bob@mx.test, x@off.test"
    host.postconf(virtual_alias_maps=host.table("aliases", aliases))
    host.start()
    printed = host.cli("send", "--from", "a@list.test", "--to", "mixed@list.test", check=False)
    assert "Delivered: bob@mx.test: sent" in printed.stdout
    assert "Refused: nobody@mx.test: bounced" in printed.stdout
    assert printed.stdout.endswith("\nDelivered to 1 of 2 addresses.\n")
    report = send(host, "slow@list.test", "--wait", "20")
    outcomes = {member["address"]: member["outcome"] for member in report["members"]}
    assert outcomes == {"bob@mx.test": "delivered", "x@off.test": "deferred"}
    assert report["outcome"] == "partial"


def test_without_a_log_only_idmx_is_known_to_have_delivered(lab, mx):
    host = lab.host("quiet.test", sends=True)
    lab.receiver("heard.test")
    host.maillog.rename(host.maillog.with_name("elsewhere"))
    host.maillog.symlink_to("/dev/null")
    assert send(host, "bob@heard.test", sender="alice@quiet.test")["outcome"] == "delivered"
    assert send(host, "bob@mx.test", sender="alice@quiet.test")["outcome"] == "unknown"


@pytest.mark.parametrize("to", ["bob", "bob@b.test\nBcc: eve@b.test", "a@b.test, c@d.test"])
def test_a_bad_address_sends_nothing(sender, to):
    before = sender.log()
    done = sender.cli("send", "--from", "alice@a.test", "--to", to, check=False)
    assert (done.returncode, "argument --to" in done.stderr) == (2, True)
    assert "pickup" not in sender.log().removeprefix(before)

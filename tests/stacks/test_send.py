"""`send` follows its message through each stack's content filters."""

import json


def send(stack, to):
    done = stack.cli("send", "--from", stack.user, "--to", to, "--json", check=False)
    return json.loads(done.stdout)


def test_mail_by_smtp_is_followed_to_the_mx(lab, stack):
    report = send(stack, "zoe@outside.test")
    assert (report["outcome"], report["over_idmx"]) == ("delivered", False), report
    assert report["reason_for_smtp"] == "no SVCB record at _idmx.outside.test"
    [submitted] = [step["text"] for step in report["steps"] if "Submitted" in step["text"]]
    assert lab.outside.wait_for_mail(submitted.partition("<")[2][:16])

"""Mail that IDMX is committed to is not sent a second way because DNS or a peer has changed."""

import pytest

from tests.integration.outbound.helpers import one_request
from tests.lab import wait_for
from tests.lab.answers import accept, hang_up, problem


@pytest.mark.parametrize("answer", [hang_up, problem(429, "rate_limited")], ids=["lost", "429"])
def test_an_endpoint_that_resolves_to_nowhere_is_unreachable(lab, sender, routed, mx, answer):
    receiver = routed(answer)
    tag = sender.send(to := f"bob@{receiver.domain}")
    sender.wait_for_deferral(to)
    lab.dns.set(receiver.name, "A", "0.0.0.0")
    sender.cli("discover", receiver.domain)
    sender.wait_for_log(to, "status=deferred", "0.0.0.0")
    receiver.answers = [accept]
    lab.dns.set(receiver.name, "A", receiver.address)
    sender.cli("discover", receiver.domain)
    sender.tool("postqueue", "-f")
    sender.drain()
    assert sender.log_lines(to, "accepted over IDMX")
    assert one_request(receiver.posts)
    assert not mx.mail(tag)


@pytest.mark.parametrize("change", ["it goes down", "its record is withdrawn"])
def test_a_request_in_doubt_goes_to_no_other_endpoint(lab, sender, routed, mx, change):
    first = routed(hang_up)
    second = lab.receiver(first.domain, name=f"two.{first.domain}", advertise=False)
    tag = sender.send(to := f"bob@{first.domain}")
    sender.wait_for_deferral(to)
    records = [f"1 {first.name}.", f"2 {second.name}."]
    if change == "it goes down":
        first.down()
    lab.dns.set(f"_idmx.{first.domain}", "SVCB", *records[change != "it goes down" :])
    sender.cli("discover", first.domain)
    tried = len(sender.log_lines(to, "status=deferred"))
    sender.tool("postqueue", "-f")
    wait_for(lambda: len(sender.log_lines(to, "status=deferred")) > tried + 1)
    first.answers = [accept]
    if change == "it goes down":
        first.up()
    sender.tool("postqueue", "-f")
    sender.drain()
    assert (second.posts, mx.mail(tag)) == ([], [])
    assert one_request(first.posts)


def test_a_fallback_that_keeps_refusing_is_asked_ever_less_often(sender, routed, mx):
    receiver = routed(problem(404, "unsupported_version", versions=["v2"]))
    smtpd = sender.queue_dir / "public/idmx-fallback"
    hidden = smtpd.rename(smtpd.with_name("hidden"))
    sender.configure(testing={"first_retry": "10m"})
    tag = sender.send(to := f"bob@{receiver.domain}")
    waits = []
    for count in (1, 2, 3):
        wait_for(lambda count=count: len(sender.log_lines(to, "SMTP failed")) == count)
        sender.wait_for_deferral(to)
        [row] = sender.cli_json("status")["held"]
        waits.append(round((row["due"] - receiver.posts[0].at) / 600))
        if count == 3:
            hidden.rename(smtpd)
        sender.tool("postqueue", "-f")
    sender.configure(testing={"first_retry": "1s"})
    assert waits == [1, 2, 4]
    assert len(mx.wait_for_mail(tag)) == 1


@pytest.mark.parametrize("answers_again", [True, False])
@pytest.mark.parametrize("answer", [hang_up, problem(429, "rate_limited")], ids=["lost", "429"])
def test_a_new_option_of_the_smtp_client_sends_no_committed_mail_by_smtp(
    sender, routed, mx, answer, answers_again
):
    receiver = routed(answer)
    tag = sender.send(to := f"bob@{receiver.domain}")
    sender.wait_for_deferral(to)
    sender.postconf("-P", "smtp/unix/smtp_connect_timeout=20s")
    sender.reload_postfix()
    sender.wait_for_log(receiver.domain, "lack the SMTP client's smtp_connect_timeout")
    tried = len(receiver.posts)
    if not answers_again:
        sender.configure(testing={"fallback_window": "0.1s"})
    falls_back = answer is hang_up and not answers_again
    sender.tool("postqueue", "-f")
    wait_for(lambda: len(receiver.posts) > tried or mx.mail(tag), "the next step")
    if not falls_back:
        receiver.answers = [accept]
    sender.drain()
    sender.configure(testing={"fallback_window": "1h"})
    sender.postconf("-PX", "smtp/unix/smtp_connect_timeout")
    sender.reload_postfix()
    mx.drain()
    assert one_request(receiver.posts)
    assert len(mx.mail(tag)) == falls_back

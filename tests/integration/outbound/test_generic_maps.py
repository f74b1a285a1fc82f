"""smtp_generic_maps rewrite the sender on the wire. Reports go to the sender, as in Postfix."""

import pytest

from tests.lab.answers import capabilities

CHECKS = "regexp:{{/^Subject:/ PREPEND X-Checked: yes}}"


@pytest.fixture(scope="module", params=["", CHECKS], ids=["alone", "with checks"])
def sender(lab, request):
    domain = "checks.test" if request.param else "a.test"
    generic = f"inline:{{alice@{domain}=carol@{domain}}}"
    main = {"smtp_generic_maps": generic, "smtp_header_checks": request.param}
    return lab.host(domain, sends=True, main=main)


@pytest.fixture(scope="module")
def strict(lab):
    """It knows its users, and its IDMX endpoint has mail fall back at once."""
    host = lab.host("strict.test")
    lab.receiver("strict.test", name="v2.strict.test", capabilities=capabilities(versions=["v2"]))
    return host


def test_a_bounce_after_the_fallback(sender, strict):
    tag = sender.send(["nobody@strict.test", "bob@strict.test"])
    [bounce], [mail] = sender.wait_for_mail(tag), strict.wait_for_mail(tag)
    assert bounce.recipient == f"alice@{sender.domain}"
    assert mail.fields("Return-Path") == [f"<carol@{sender.domain}>"]
    assert b"from idmx-fallback" in mail.head
    assert mail.fields("X-Checked") == ["yes"] * (sender.domain == "checks.test")


def test_a_report_of_success(sender, routed):
    receiver = routed()
    tag = sender.send(f"bob@{receiver.domain}", rcpt_options=["NOTIFY=SUCCESS"])
    [report] = sender.wait_for_mail(tag)
    assert report.recipient == f"alice@{sender.domain}"
    assert receiver.posts[0].envelope["from"] == f"carol@{sender.domain}"

"""With default settings each stack marks strangers, and nobody else."""

import smtplib

import pytest

from tests.lab.stacks.stack import refusal

MARK = "X-IDMX-Outside"


def marks(stack, **options):
    [mail] = stack.wait_for_mail(stack.send(stack.mailboxes[1], **options))
    return mail.fields(MARK)


def test_the_milter_finds_no_gap(stack):
    stack.wait_for_border()
    assert "nothing is signed" not in stack.cli("doctor", check=False).stdout


@pytest.mark.parametrize("by", ["login", "sendmail"])
def test_our_own_mail_is_not_marked(stack, by):
    assert marks(stack, by=by) == []


def test_a_stranger_is_marked(stack):
    assert marks(stack, by="stranger") == ["forwardable"]


def test_a_stranger_with_our_sender_is_marked_or_refused(stack):
    try:
        outcome = marks(stack, by="stranger", sender=stack.user)
    except (smtplib.SMTPResponseException, smtplib.SMTPRecipientsRefused) as error:
        outcome = refusal(error)[0] // 100
    assert outcome in (["forwardable"], 5)


@pytest.mark.profiles("docker-mailserver")
def test_a_session_that_the_filter_keeps_open_does_not_delay_signing(lab, profile):
    stack = lab.stack(profile, "busy.test")
    lab.outside.wait_for_mail(stack.send("zoe@outside.test"))
    stack.switch_on()
    stack.wait_for_border()
    assert "nothing is signed" not in stack.cli("doctor", check=False).stdout

"""After `setup`, with the daemons under the package's accounts, each stack still carries mail."""

import pwd
from pathlib import Path

import pytest

from tests.lab.opendkim import dkim_verifies


def test_the_daemons_run_unprivileged(stack):
    owners = [Path(f"/proc/{daemon.pid}").stat().st_uid for daemon in stack.daemons]
    names = [pwd.getpwuid(owner).pw_name for owner in owners]
    assert names == ["postfix-idmx", "postfix-idmx", "postfix-idmx-bridge"]


@pytest.mark.parametrize("by", ["login", "sendmail"])
def test_mail_leaves(lab, stack, profile, by):
    [mail] = lab.outside.wait_for_mail(stack.send("zoe@outside.test", by=by))
    assert dkim_verifies(mail) == (stack.has_dkim and (profile, by) != ("mailu", "sendmail"))


def test_mail_arrives(stack):
    tag = stack.send(stack.mailboxes[1], by="stranger")
    assert stack.wait_for_mail(tag) == stack.mailbox(stack.mailboxes[1], tag)

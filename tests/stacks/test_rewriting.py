"""Each profile writes Postfix's files again as its stack does, and honours the stack's hook."""

import pytest

# Whether an edit by hand outlives it: to main.cf, to a service of the stack, and a new service.
SURVIVES = {
    "mailinabox": (True, False, True),
    "docker-mailserver": (False, False, False),
    "mailcow": (False, True, True),
    "iredmail": (True, True, True),
    "mailu": (False, False, False),
    "modoboa": (False, False, False),
    "yunohost": (True, True, True),
    "chatmail": (False, False, False),
    "proxmox": (False, False, False),
    "ispconfig": (True, True, True),
}

HOOKS = [
    ("docker-mailserver", "postfix-main.cf", "hopcount_limit = 42"),
    ("docker-mailserver", "user-patches.sh", "postconf hopcount_limit=42"),
    ("mailcow", "extra.cf", "hopcount_limit = 42"),
    ("mailu", "postfix.cf", "hopcount_limit = 42"),
    ("yunohost", "conf_regen/20-own", 'echo hopcount_limit=42 >>"$4/etc/postfix/main.cf"'),
]


def test_what_becomes_of_edits_by_hand(lab, profile):
    stack = lab.stack(profile, f"edited-{profile}.test")
    submission = "submission/inet" if stack.users_port == 587 else f"{stack.users_port}/inet"
    stack.postconf(hopcount_limit=42)
    stack.postconf("-P", f"{submission}/smtpd_recipient_limit=43")
    stack.postconf("-M", "mine/unix=mine unix - - n - - discard")
    stack.regenerate()
    files = stack.postconf("-n") + stack.postconf("-M")
    edits = ("hopcount_limit = 42", "smtpd_recipient_limit=43", "mine ")
    assert tuple(edit in files for edit in edits) == SURVIVES[profile]
    lab.outside.wait_for_mail(stack.send("zoe@outside.test"))
    stack.stop()


@pytest.mark.parametrize(("name", "hook", "text"), HOOKS)
def test_the_hook_is_honoured(lab, name, hook, text):
    stack = lab.stack(name, f"hooked{len(lab.hosts)}.test")
    (stack.hooks / hook).parent.mkdir(exist_ok=True)
    (stack.hooks / hook).write_text(f"{text}\n")
    stack.regenerate()
    assert stack.postconf("-h", "hopcount_limit") == "42"
    lab.outside.wait_for_mail(stack.send("zoe@outside.test"))
    stack.stop()

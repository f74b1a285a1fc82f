"""IDMX comes back after each stack has rewritten Postfix's files, as docs/stacks.md says."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.lab.stacks import PROFILES

MANUAL = Path(__file__).parents[2] / "docs" / "stacks.md"


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def server(lab, profile):
    stack = lab.stack(profile, f"recipe-{profile}.test")
    stack.switch_on(config={"outbound": {"override_relayhost": profile == "chatmail"}})
    yield stack
    stack.stop()


def assert_idmx_works(stack, receiver):
    stack.wait_for_border()
    done = stack.cli("send", "--from", stack.user, "--to", f"zoe@{receiver.domain}", "--json")
    assert json.loads(done.stdout)["over_idmx"], done.stdout
    assert "nothing changed" in stack.cli("setup").stdout


@pytest.mark.profiles(*(name for name in PROFILES if name != "yunohost"))
def test_the_wiring_is_restored_after_a_regeneration(lab, profile, server):
    """By what `setup --keep` runs on a host. A container's layer calls the same function."""
    receiver = lab.receiver(f"to-{profile}.test")
    server.regenerate()
    lab.outside.wait_for_mail(server.send("zoe@outside.test", by="sendmail"))
    server.cli("setup", "--restore")
    assert_idmx_works(server, receiver)


@pytest.mark.profiles("yunohost")
def test_the_printed_hook_wires_the_files_that_yunohost_installs(lab, server, monkeypatch):
    receiver = lab.receiver("to-yunohost.test")
    [hook] = re.findall(r"(?s)```sh\n(#!/bin/sh.*?)```", MANUAL.read_text())
    hook = hook.replace("/etc/postfix-idmx", str(server.directory))
    script(server.hooks / "conf_regen/20-postfix", hook)
    monkeypatch.setenv("PATH", f"{Path(server.command[0]).parent}:{os.environ['PATH']}")
    server.regenerate(force=True)
    assert_idmx_works(server, receiver)

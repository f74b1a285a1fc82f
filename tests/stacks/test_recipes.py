"""Each recipe of docs/regeneration.md, as printed, outlives its stack's rewriting of the files."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest

from idmx_milter.postfix.settings import names
from idmx_milter.postfix.sockets import listening_process
from tests.lab import wait_for
from tests.lab.namespace import run

ROOT = Path(__file__).parents[2]
HEADINGS = {"mailinabox": "mail-in-a-box"}
# Where the profile's `rewrite_files` looks for the recipe. Other recipes are commands.
HOOKS = {
    "yunohost": "conf_regen/20-postfix",
    "docker-mailserver": "user-patches.sh",
    "mailcow": "postfix/idmx",
    "mailu": "RUN",
}
CONTAINERS = ("docker-mailserver", "mailcow", "mailu")


def printed(heading, stack):
    """The code blocks under a heading, with the paths that the lab has."""
    sections = re.split(r"(?m)^##+ (.+)\n", (ROOT / "docs/regeneration.md").read_text())
    text = dict(zip(map(str.lower, sections[1::2]), sections[2::2], strict=True))[heading]
    text = re.sub(r"/etc/postfix-idmx|/run(?=/postfix)", str(stack.directory), text)
    text = re.sub(r" (/usr/local/bin|/opt|)(?=/(start|postfix\.sh))", f" {stack.hooks}", text)
    return re.findall(r"(?s)```\w+\n(.*?)```", text)


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def server(lab, profile, monkeypatch):
    stack = lab.stack(profile, f"recipe-{profile}.test")
    stack.switch_on(config={"outbound": {"override_relayhost": profile == "chatmail"}})
    tools = stack.directory / "bin"
    command = f'#!/bin/sh\nexec {stack.command[0]} --config {stack.config_file} "$@"\n'
    script(tools / "postfix-idmx", command)
    script(tools / "ssh", '#!/bin/sh\nshift; exec "$@"\n')
    for installer in ("mailinabox", "run.py", "scripts/cmdeploy"):  # `regenerate` does their work
        script(tools / installer, "#!/bin/sh\n")
    monkeypatch.chdir(tools)
    monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")
    monkeypatch.setenv("MAIL_CONFIG", str(stack.config_dir))
    yield stack
    monkeypatch.delenv("MAIL_CONFIG")
    stop_supervisord(stack)
    stack.stop()


def stop_supervisord(stack):
    if (pid_file := stack.directory / "postfix-idmx-supervisord.pid").exists():
        os.kill(int(pid_file.read_text()), signal.SIGTERM)
        wait_for(lambda: not pid_file.exists(), "supervisord to stop")


def prepare_container(stack):
    start, supervisord = printed("in a container", stack)
    script(stack.directory / "before-postfix", start)
    (stack.directory / "supervisord.conf").write_text(supervisord)
    shutil.copy(ROOT / "packaging/supervisord.conf", stack.directory / "daemons.conf")
    for daemon in stack.daemons:
        daemon.stop()


def assert_idmx_works(stack, receiver):
    for name in (names.LMTP_SOCKET, names.POLICY_SOCKET):
        wait_for(lambda name=name: listening_process(stack.queue_dir / name), name)
    stack.wait_for_border()
    done = stack.cli("send", "--from", stack.user, "--to", f"zoe@{receiver.domain}", "--json")
    assert json.loads(done.stdout)["over_idmx"], done.stdout
    assert "nothing changed" in stack.cli("setup").stdout


def test_the_recipe_outlives_a_regeneration(lab, profile, server):
    receiver = lab.receiver(f"to-{profile}.test")
    [recipe] = printed(HEADINGS.get(profile, profile), server)
    if profile in CONTAINERS:
        prepare_container(server)
    if profile in HOOKS:
        script(server.hooks / HOOKS[profile], recipe)
    server.regenerate(**{"force": True} if profile == "yunohost" else {})
    if profile not in HOOKS:
        # Meanwhile, mail flows.
        lab.outside.wait_for_mail(server.send("zoe@outside.test", by="sendmail"))
        run("sh", "-ec", recipe)
        server.files.backdate()
    assert_idmx_works(server, receiver)
    if profile == "docker-mailserver":
        stop_supervisord(server)
        server.regenerate(restart=True)
        assert_idmx_works(server, receiver)

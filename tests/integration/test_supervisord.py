"""The shipped file, unchanged, under real supervisord and with the package's two users."""

import os
import pwd
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.lab import wait_for
from tests.lab.process import Process
from tests.lab.stacks.package import install_package

SHIPPED = Path(__file__).parents[2] / "packaging" / "supervisord.conf"
USERS = {"policy": "postfix-idmx", "milter": "postfix-idmx", "bridge": "postfix-idmx-bridge"}


class Supervisor(Process):
    def __init__(self, host):
        self.directory = host.directory / "supervisor"
        self.directory.mkdir()
        command = self.directory / "postfix-idmx"
        command.write_text(f'#!/bin/sh\nexec {host.command[0]} --config {host.config_file} "$@"\n')
        command.chmod(0o755)
        self._config = self.directory / "supervisord.conf"
        self._config.write_text(
            f"[supervisord]\nnodaemon=true\nuser=root\nchildlogdir={self.directory}\n"
            f"[unix_http_server]\nfile={self.directory}/socket\n"
            f"[supervisorctl]\nserverurl=unix://{self.directory}/socket\n"
            "[rpcinterface:supervisor]\n"
            "supervisor.rpcinterface_factory=supervisor.rpcinterface:make_main_rpcinterface\n"
            f"[include]\nfiles={SHIPPED}\n"
        )
        super().__init__(
            ["supervisord", "-c", self._config],
            self.directory / "output",
            env=os.environ | {"PATH": f"{self.directory}:{os.environ['PATH']}"},
            cwd=self.directory,
        )

    def control(self, *arguments):
        command = ["supervisorctl", "-c", self._config, *arguments]
        return subprocess.run(command, capture_output=True, text=True).stdout

    def pid_of(self, daemon):
        return int(self.control("pid", f"postfix-idmx-{daemon}"))


def starts(host, daemon):
    return len(host.log_lines(f"postfix-idmx/{daemon}", "started, version"))


@pytest.fixture(scope="module")
def peer(lab):
    return lab.host("b.test", sends=True, receives=True)


@pytest.fixture(scope="module")
def host(lab, peer):
    command = install_package(lab)
    host = lab.host("a.test", sends=True, receives=True, command=command, start=False)
    endpoint = {"listen": f"{host.address}:8443", "hostnames": [f"{host.idmx_host}:8443"]}
    host.configure(inbound=endpoint)
    shutil.chown(host.certificate[1], group="postfix-idmx-bridge")
    host.publish_records(host.cli("setup").stdout)
    host.start_postfix()
    return host


@pytest.fixture(scope="module")
def supervisor(lab, host):
    supervisor = Supervisor(host)
    supervisor.launch()
    lab.on_exit(supervisor.stop)
    supervisor.wait_until(lambda: starts(host, "policy") and starts(host, "milter"))
    assert "Not started" in supervisor.control("status", "postfix-idmx-bridge")
    supervisor.control("start", "postfix-idmx-bridge")
    supervisor.wait_until(lambda: starts(host, "bridge"))
    return supervisor


def assert_mail_flows(host, peer, user):
    for sender, receiver in ((host, peer), (peer, host)):
        sender.cli("discover", receiver.domain)
        tag = sender.send(f"{user}@{receiver.domain}")
        assert [mail.by_idmx for mail in receiver.wait_for_mail(tag)] == [True]


def test_the_daemons_carry_mail_as_their_own_users(supervisor, host, peer):
    assert_mail_flows(host, peer, "bob")
    for daemon, user in USERS.items():
        status = Path(f"/proc/{supervisor.pid_of(daemon)}/status").read_text()
        assert f"\nUid:\t{pwd.getpwnam(user).pw_uid}\t" in status


def test_a_killed_daemon_comes_back(supervisor, host, peer):
    for daemon in USERS:
        os.kill(supervisor.pid_of(daemon), signal.SIGKILL)
    wait_for(lambda: all(starts(host, daemon) == 2 for daemon in USERS), "new daemons", 60)
    assert_mail_flows(host, peer, "carol")


def test_all_stop_cleanly_with_supervisord(supervisor):
    assert supervisor.stop() == 0
    for daemon in USERS:
        assert f"stopped: postfix-idmx-{daemon} (exit status 0)" in supervisor.output()

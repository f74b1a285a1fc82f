"""The policy daemon as Postfix and systemd meet it."""

import contextlib
import os
import resource
import signal
import socket

import pytest

from idmx_milter.postfix.settings import names
from tests.lab import wait_for
from tests.lab.process import Daemon
from tests.lab.scene import Scene
from tests.lab.socketmap import ask, connect

ROUTED = "ätsch.peer.test"
FOUND = f"OK {names.route_for('xn--tsch-koa.peer.test')}".encode()


@pytest.fixture(scope="module")
def host(lab):
    host = Scene(lab).host
    host.cli("discover", ROUTED)
    return host


def test_odd_keys_get_an_answer_each_on_one_connection(host):
    keys = [b"*", b"", "ätsch.example".encode(), b"[192.0.2.1]", b"\xff\xfe.test", b"x" * 10_000]
    with connect(host) as link:
        for key in [*keys, b"bob@" + ROUTED.encode(), b".peer.test", b"a\0b", b"a\nb"]:
            assert ask(link, key) == b"NOTFOUND "
        assert ask(link, b"a.test", table=b"other").startswith(b"PERM ")
        for spelling in (ROUTED, ROUTED.upper(), "xn--tsch-koa.peer.test."):
            assert ask(link, spelling.encode()) == FOUND


def test_a_client_that_speaks_nonsense_loses_only_its_own_connection(host):
    with connect(host) as good, connect(host) as bad:
        bad.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert bad.recv(100) == b""
        assert ask(good, ROUTED.encode()) == FOUND


def test_5000_connections_leave_no_descriptor_behind(host):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    at_once = 5000 if most > 6000 else 500
    with connect(host) as link:
        ask(link, ROUTED.encode())  # which opens its databases
        before = host.policy.descriptors()
    for _ in range(5000 // at_once):
        with contextlib.ExitStack() as open_links:
            links = [open_links.enter_context(connect(host)) for _ in range(at_once)]
            assert {ask(link, ROUTED.encode()) for link in links} == {FOUND}
    wait_for(lambda: host.policy.descriptors() <= before, "the descriptors to be closed")


@pytest.mark.parametrize("name", ["policy", "milter"])
def test_a_second_daemon_fails_and_leaves_the_first_its_sockets(host, name):
    sockets = sorted((host.queue_dir / "idmx").iterdir())
    inodes = [path.stat().st_ino for path in sockets]
    done = host.cli(name, check=False)
    assert done.returncode != 0
    assert f"another 'postfix-idmx {name}' is running" in done.stderr
    assert [path.stat().st_ino for path in sockets] == inodes


@pytest.mark.parametrize("name", ["policy", "milter"])
def test_a_daemon_that_cannot_listen_exits_non_zero(host, name):
    daemon, path = getattr(host, name), host.queue_dir / "idmx" / name
    daemon.kill()
    path.unlink()
    path.mkdir()
    done = host.cli(name, check=False)
    path.rmdir()
    daemon.start()
    assert done.returncode != 0
    assert str(path) in done.stderr


def test_the_watchdog_is_fed_only_while_the_daemon_can_answer(host):
    host.policy.kill()  # which leaves its socket file
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(host.directory / "notify"))
        environment = {"NOTIFY_SOCKET": systemd.getsockname(), "WATCHDOG_USEC": "200000"}
        output = host.directory / "watched.output"
        watched = Daemon(host.policy.command, output, env=os.environ | environment)
        host.lab.on_exit(watched.stop)
        watched.launch()
        systemd.settimeout(30)
        assert systemd.recv(100) == b"READY=1"
        with connect(host) as link:
            assert ask(link, ROUTED.encode()) == FOUND
        assert [systemd.recv(100) for _ in range(3)] == [b"WATCHDOG=1"] * 3
        watched.signal(signal.SIGSTOP)
        systemd.settimeout(0.5)
        with pytest.raises(TimeoutError):
            for _ in range(1000):  # past those that were already sent
                systemd.recv(100)
        watched.signal(signal.SIGCONT)
        systemd.settimeout(30)
        assert systemd.recv(100) == b"WATCHDOG=1"
        assert watched.stop() == 0
    host.policy.start()


@pytest.mark.parametrize("hang", ["stopped", "blocked"])
def test_without_systemd_a_hung_daemon_ends_itself(host, hang):
    saved = host.config_file.with_suffix(".saved")
    host.config_file.rename(saved)
    os.mkfifo(host.config_file)  # a reload blocks the event loop on it
    try:
        host.policy.signal(signal.SIGSTOP if hang == "stopped" else signal.SIGHUP)
        assert host.policy.popen.wait(timeout=60) == -signal.SIGKILL
    finally:
        saved.rename(host.config_file)
    if hang == "blocked":
        assert "in reload_config" in host.policy.output()
    host.policy.start()

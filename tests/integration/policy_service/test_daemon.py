"""The policy daemon as Postfix and a service manager meet it."""

import contextlib
import resource
import signal
import subprocess
import sys
import time

import pytest

from idmx_milter.postfix.settings import names
from tests.lab import wait_for
from tests.lab.memcache import ask, connect
from tests.lab.process import Daemon
from tests.lab.scene import Scene

ROUTED = "ätsch.peer.test"
FOUND = names.route_for("xn--tsch-koa.peer.test").encode()


@pytest.fixture(scope="module")
def host(lab):
    host = Scene(lab).host
    host.cli("discover", ROUTED)
    return host


def test_odd_keys_get_an_answer_each_on_one_connection(host):
    keys = [b"*", b"", "ätsch.example".encode(), b"[192.0.2.1]", b"\xff\xfe.test", b"x" * 10_000]
    with connect(host) as link:
        for key in [*keys, b"bob@" + ROUTED.encode(), b".peer.test", b"a\0b", b"a\nb"]:
            assert ask(link, key) is None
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
        ask(link, ROUTED.encode())
        before = host.policy.descriptors()
    for _ in range(5000 // at_once):
        with contextlib.ExitStack() as open_links:
            links = [open_links.enter_context(connect(host)) for _ in range(at_once)]
            assert {ask(link, ROUTED.encode()) for link in links} == {FOUND}
    wait_for(lambda: host.policy.descriptors() <= before, "the descriptors to be closed")


def test_a_second_milter_fails_and_leaves_the_first_its_sockets(host):
    sockets = sorted((host.queue_dir / "idmx").iterdir())
    inodes = [path.stat().st_ino for path in sockets]
    done = host.cli("milter", check=False)
    assert done.returncode != 0
    assert "another 'postfix-idmx milter' is running" in done.stderr
    assert [path.stat().st_ino for path in sockets] == inodes


@pytest.mark.parametrize(("name", "socket"), [("policy", "routes"), ("milter", "milter")])
def test_a_daemon_that_cannot_listen_exits_non_zero(host, name, socket):
    daemon, path = getattr(host, name), host.queue_dir / "idmx" / socket
    daemon.kill()
    path.unlink()
    path.mkdir()
    done = host.cli(name, check=False)
    path.rmdir()
    daemon.start()
    assert done.returncode != 0
    assert str(path) in done.stderr


def test_one_that_takes_over_leaves_no_lookup_without_its_route(lab, host):
    """Postfix's own client asks, as the queue manager's resolver does."""
    table = host.config_dir / "policy.cf"
    table.write_text(
        f"memcache = unix:{host.queue_dir}/idmx/routes\nbackup = inline:{{-=-}}\nmax_try = 1\n"
    )
    command = ["postmap", "-c", host.config_dir, "-q", "-", f"memcache:{table}"]
    stand_in = Daemon(host.policy.command, host.directory / "stand-in.output")
    lab.on_exit(stand_in.stop)
    with (host.directory / "answers").open("w+") as found:
        # Like Postfix's daemons, it must ignore SIGPIPE.
        postmap = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=found, bufsize=0, restore_signals=False
        )
        asked = 0
        for new, old in ((stand_in, host.policy), (host.policy, stand_in)):
            new.launch()
            while old.running:
                assert (asked := asked + 1) < 30_000
                postmap.stdin.write(f"bob@{ROUTED}\n{ROUTED}\n".encode())
                time.sleep(0.002)
            assert old.stop() == 0
        postmap.communicate(timeout=60)
        found.seek(0)
        assert len(found.readlines()) == asked


def test_it_says_where_it_hangs_and_ends_itself():
    code = "import asyncio, time; from idmx_milter.runtime.deadline import die_when_hung\n"
    code += "async def stuck(): die_when_hung(1); time.sleep(60)\nasyncio.run(stuck())"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=50)
    assert done.returncode == -signal.SIGKILL
    assert "in stuck" in done.stderr

"""A restart under a service manager that stores descriptors. tests/deb has it under systemd."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

from tests.lab.client import Connection
from tests.lab.process import Daemon


def stored_by_bridge(manager):
    """The name and the descriptor, as sd_pid_notify_with_fds(3) sends them."""
    while True:
        message, descriptors, *_ = socket.recv_fds(manager, 1024, 1)
        if descriptors:
            assert message.startswith(b"FDSTORE=1\nFDNAME=")
            return message.decode().rpartition("=")[2], descriptors[0]


def test_no_sender_notices_a_restart(lab, sender):
    host = lab.host("b.test", receives=True)
    host.bridge.stop()
    command, output = host.bridge.command, host.directory / "managed.output"
    environment = os.environ | {"NOTIFY_SOCKET": str(lab.directory / "notify")}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager, ThreadPoolExecutor() as pool:
        manager.bind(environment["NOTIFY_SOCKET"])
        manager.settimeout(60)
        host.bridge = Daemon(command, output, env=environment)
        host.bridge.start()
        slow = sender.post(host)
        with Connection(lab, host) as link:
            link.write(stream := link.begin(slow), slow.body[:100])
            link.request("GET", "/v1/capabilities")
            host.bridge.signal(signal.SIGTERM)
            host.wait_for_log("bridge", f"[{host.bridge.pid}]: stopping")
            assert sender.deliver(host)[0] == ["accepted"]  # a slow upload keeps nobody out
            link.write(stream, slow.body[100:], end=True)
            assert link.response(stream).results == ["accepted"]
        name, listener = stored_by_bridge(manager)
        assert host.bridge.popen.wait(60) == 0
        socket.create_connection((host.address, 443)).close()
        meanwhile = pool.submit(sender.deliver, host)
        script = f'export LISTEN_PID=$$; exec "$@" 3<&{listener}-'
        environment |= {"LISTEN_FDS": "1", "LISTEN_FDNAMES": name}
        host.bridge = Daemon(
            ["bash", "-c", script, "-", *command], output, env=environment, pass_fds=[listener]
        )
        host.bridge.start()
        os.close(listener)
        assert meanwhile.result()[0] == ["accepted"]
        while (said := manager.recv(1024)).startswith(b"STOPPING"):
            pass
        assert said == f"FDSTOREREMOVE=1\nFDNAME={name}".encode()

"""No sender notices when systemd restarts the bridge."""

import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.deb.machine import ADDRESS
from tests.deb.steps import arrival, send_and_receive

pytestmark = pytest.mark.usefixtures("journal_after_a_failure")


def test_every_connection_is_served_while_it_restarts(machine, peer):
    send_and_receive(machine, peer)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    done, served = threading.Event(), []

    def keep_connecting():
        while not done.wait(0.05) and len(served) < 5000:
            with socket.create_connection((ADDRESS, 443), 60) as link:
                context.wrap_socket(link).close()
            served.append(True)

    with ThreadPoolExecutor() as threads:
        client = threads.submit(keep_connecting)
        try:
            for _ in range(2):  # the second bridge must hand on what it was handed
                before = machine.unit("bridge", "MainPID")
                machine.sh("systemctl restart postfix-idmx-bridge")
                assert machine.unit("bridge", "MainPID") != before
                assert arrival(peer, machine, "alice@example.org") == "IDMX"
        finally:
            done.set()
        client.result()
    assert served and not peer.log_lines("status=deferred")
    assert machine.unit("bridge", "NFileDescriptorStore") == "0"


def test_the_port_closes_when_it_is_stopped(machine):
    machine.sh("systemctl stop postfix-idmx-bridge")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((ADDRESS, 443), 10)

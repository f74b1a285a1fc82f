"""A resolver that never answers for one zone, as when that zone's servers are down."""

import contextlib
import socket
import threading
from pathlib import Path

import dns.message
import dns.name
import dns.query

from tests.lab import nameserver

ADDRESS = "127.0.0.54"


@contextlib.contextmanager
def dead_zone(zone):
    def relay():
        while (datagram := server.recvfrom(4096))[0]:
            query = dns.message.from_wire(datagram[0])
            if not query.question[0].name.is_subdomain(dns.name.from_text(zone)):
                server.sendto(dns.query.udp(query, nameserver.ADDRESS, 10).to_wire(), datagram[1])

    resolv_conf = Path("/etc/resolv.conf")  # the lab's own
    usual = resolv_conf.read_text()
    assert nameserver.ADDRESS in usual
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as server:
        server.bind((ADDRESS, 53))
        (thread := threading.Thread(target=relay, daemon=True)).start()
        resolv_conf.write_text(usual.replace(nameserver.ADDRESS, ADDRESS))
        try:
            yield
        finally:
            resolv_conf.write_text(usual)
            server.sendto(b"", (ADDRESS, 53))
            thread.join(10)

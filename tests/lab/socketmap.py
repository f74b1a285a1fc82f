"""A client of the policy daemon."""

import socket

from idmx_milter.postfix.settings import names
from policy_service import netstring


def connect(host):
    link = socket.socket(socket.AF_UNIX)
    link.connect(str(host.queue_dir / names.POLICY_SOCKET))
    link.settimeout(30)
    return link


def ask(link, key, table=b"idmx"):
    link.sendall(netstring.encode(b"%s %s" % (table, key)))
    length, _, rest = link.recv(4096).partition(b":")
    assert rest[int(length) :] == b","
    return rest[:-1]

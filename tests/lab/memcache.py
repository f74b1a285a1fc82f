"""A client of the policy daemon."""

import socket


def connect(host):
    link = socket.socket(socket.AF_UNIX)
    link.connect(str(host.queue_dir / "idmx/routes"))
    link.settimeout(30)
    return link


def ask(link, key):
    """The value, or None."""
    link.sendall(b"get %s\r\n" % key)
    answer = b""
    while not answer.endswith(b"END\r\n"):
        answer += (piece := link.recv(65536))
        assert piece, "the policy daemon hung up"
    return answer.split(b"\r\n")[1] if answer.startswith(b"VALUE") else None

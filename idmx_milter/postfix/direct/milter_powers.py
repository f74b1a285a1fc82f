"""Asks another milter what it may do to a message, by the protocol's opening exchange."""

import socket
import struct
from pathlib import Path

_TIMEOUT = 1
_NEGOTIATION = struct.Struct("!IcIII")  # length, command, version, actions, protocol steps
_ALL_ACTIONS, _ALL_STEPS = 0x1FF, 0x1FFFFF
# Later milters are not told of these changes to the envelope.
_HIDDEN_ACTIONS = {0x08: "remove recipients", 0x40: "change the sender"}


def hidden_power(address: str, queue_directory: Path) -> str | None:
    """What the milter may do that ours could not see, if anything. Blocks."""
    try:
        with _connect(address, queue_directory) as link, link.makefile("rb") as replies:
            link.sendall(_NEGOTIATION.pack(13, b"O", 6, _ALL_ACTIONS, _ALL_STEPS))
            _, command, _, actions, _ = _NEGOTIATION.unpack(replies.read(_NEGOTIATION.size))
            link.sendall(struct.pack("!Ic", 1, b"Q"))
    except (OSError, ValueError, struct.error) as error:
        return f"the earlier milter {address} cannot be asked what it does ({error})"
    powers = [power for bit, power in _HIDDEN_ACTIONS.items() if actions & bit or command != b"O"]
    return f"the earlier milter {address} may {' and '.join(powers)}" if powers else None


def _connect(address: str, queue_directory: Path) -> socket.socket:
    kind, _, where = address.partition(":")
    if kind == "inet":
        host, _, port = where.rpartition(":")
        return socket.create_connection((host.strip("[]"), int(port)), _TIMEOUT)
    in_chroot = queue_directory / where.lstrip("/")
    link = socket.socket(socket.AF_UNIX)
    try:
        link.settimeout(_TIMEOUT)
        link.connect(str(in_chroot) if in_chroot.exists() else where)
    except OSError:
        link.close()
        raise
    return link

"""Steers new connections in the kernel, before granian can accept them. See socket(7)."""

import contextlib
import ctypes
import socket
import struct

_SO_ATTACH_FILTER = 26
_SO_DETACH_FILTER = 27
_SO_ATTACH_REUSEPORT_CBPF = 51
_BPF_RETURN = 0x06


def prefer_second(listener: socket.socket) -> None:
    """The program picks by order of arrival, and is ignored once only one listener is left."""
    with contextlib.suppress(OSError):  # some sandboxes lack it; then both get connections
        _attach(listener, _SO_ATTACH_REUSEPORT_CBPF, 1)


def pause(listener: socket.socket) -> None:
    """Drops attempts to connect, as a full backlog does. TCP repeats them."""
    _attach(listener, _SO_ATTACH_FILTER, 0)


def resume(listener: socket.socket) -> None:
    listener.setsockopt(socket.SOL_SOCKET, _SO_DETACH_FILTER, 0)


def _attach(listener: socket.socket, option: int, result: int) -> None:
    program = ctypes.create_string_buffer(struct.pack("HBBI", _BPF_RETURN, 0, 0, result))
    listener.setsockopt(socket.SOL_SOCKET, option, struct.pack("HP", 1, ctypes.addressof(program)))

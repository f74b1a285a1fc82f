"""The listening socket, and its successor when the certificate changes."""

import contextlib
import ctypes
import errno
import socket
import struct

from idmx_milter.runtime.errors import OperatorError
from idmx_milter.runtime.listen import Listen

BACKLOG = 1024

_SO_ATTACH_REUSEPORT_CBPF = 51
_RETURN_ONE = struct.pack("HBBI", 0x06, 0, 0, 1)  # BPF_RET | BPF_K


def listen_on(listen: Listen, beside_ours: bool) -> socket.socket:
    """Fails if the port is taken, unless `beside_ours`; that socket gets all new connections."""
    try:
        return _listen(listen, beside_ours)
    except OSError as error:
        if error.errno == errno.EAFNOSUPPORT and listen.host == "::":  # a kernel without IPv6
            return listen_on(Listen("0.0.0.0", listen.port), beside_ours)
        mend = {
            errno.EADDRINUSE: "; choose another port, or put the bridge behind that server",
            errno.EACCES: "; a port below 1024 needs CAP_NET_BIND_SERVICE",
        }.get(error.errno or 0, "")
        raise OperatorError(f"inbound.listen: {listen}: {error.strerror}{mend}") from None


def _listen(listen: Listen, beside_ours: bool) -> socket.socket:
    with socket.socket(socket.AF_INET6 if ":" in listen.host else socket.AF_INET) as listener:
        if listener.family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        # Set after the first bind, it lets our own successor in but no second bridge.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, beside_ours)
        listener.bind((listen.host, listen.port))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
        listener.listen(BACKLOG)
        if beside_ours:
            _prefer_second(listener)
        return listener.dup()


def _prefer_second(listener: socket.socket) -> None:
    """socket(7): the program picks by order of arrival, and is ignored once only one is left."""
    program = ctypes.create_string_buffer(_RETURN_ONE)
    description = struct.pack("HP", 1, ctypes.addressof(program))
    with contextlib.suppress(OSError):  # some sandboxes lack it; then both get connections
        listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, description)

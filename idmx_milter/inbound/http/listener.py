"""The listening socket."""

import errno
import os
import socket
from pathlib import Path

from idmx_milter.runtime.daemon import listen_for_postfix
from idmx_milter.runtime.errors import OperatorError
from idmx_milter.runtime.listen import Listen

_BACKLOG = 1024


def listen_on(listen: Listen | Path) -> socket.socket:
    try:
        if isinstance(listen, Path):
            return _listen_unix(listen)
        return _listen(listen)
    except OSError as error:
        if isinstance(listen, Path):
            raise OperatorError(f"inbound.listen: {listen}: {error.strerror or error}") from None
        if error.errno == errno.EAFNOSUPPORT and listen.host == "::":  # a kernel without IPv6
            return listen_on(Listen("0.0.0.0", listen.port))
        mend = {
            errno.EADDRINUSE: "; choose another port, or put the bridge behind that server",
            errno.EACCES: "; a port below 1024 needs CAP_NET_BIND_SERVICE",
        }.get(error.errno or 0, "")
        raise OperatorError(f"inbound.listen: {listen}: {error.strerror}{mend}") from None


def _listen_unix(path: Path) -> socket.socket:
    """Whoever may open it is believed as a proxy, so only our user and group may."""
    if path.exists():
        with socket.socket(socket.AF_UNIX) as caller:
            caller.setblocking(False)
            left_over = caller.connect_ex(str(path)) == errno.ECONNREFUSED and path.is_socket()
        if not left_over:
            raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
    return listen_for_postfix(path)


def _listen(listen: Listen) -> socket.socket:
    with socket.socket(socket.AF_INET6 if ":" in listen.host else socket.AF_INET) as listener:
        if listener.family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        listener.bind((listen.host, listen.port))
        listener.listen(_BACKLOG)
        return listener.dup()

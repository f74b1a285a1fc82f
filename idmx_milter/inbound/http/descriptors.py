"""Finds and ends granian's connections, for which it has no interface, by their descriptors."""

import contextlib
import errno
import logging
import os
import resource
import socket
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from idmx_milter.inbound.http import steering

log = logging.getLogger(__name__)

Peer = tuple[str, int]  # address and port


@dataclass(frozen=True, slots=True)
class Accepted:
    descriptor: int
    inode: int
    peer: Peer


def usual_limit() -> int:
    return _hard_limit() - _reserve()


def backlog() -> int:
    """Of the listening socket. All that wait in it must fit into the reserve."""
    return _reserve() // 2


def _hard_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[1]


def _reserve() -> int:
    return min(_hard_limit() // 4, 2048)


def _set_limit(descriptors: int) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, _hard_limit()))


class Descriptors:
    """Opens nothing, so it works when the process is out of descriptors."""

    def __init__(self) -> None:
        _set_limit(usual_limit())
        self.exhausted = False  # at the last look
        self._reserve_given = False
        self._placeholder = socket.socket(socket.AF_UNIX)
        self._probe = self._placeholder.dup()
        self._known: dict[int, Accepted | None] = {}  # by inode; None once shut down
        self._listeners: list[tuple[int, int]] = []  # descriptor and inode

    def accepted_on(self, port: int) -> list[Accepted]:
        """Blocks."""
        descriptors = _open_descriptors()
        usual, in_reserve = usual_limit(), 0
        found: dict[int, Accepted | None] = {}
        self._listeners = []
        for descriptor in descriptors:
            with contextlib.suppress(OSError):  # it has just ended
                status = os.fstat(descriptor)
                # Closing a duplicate of a database file would drop SQLite's locks.
                if not stat.S_ISSOCK(status.st_mode):
                    continue
                if (inode := status.st_ino) in self._known:
                    found[inode] = self._known[inode]
                elif accepted := self._examine(descriptor, inode, port):
                    found[inode] = accepted
                in_reserve += inode in found and descriptor >= usual
        self._known = found
        # The list has counted its own descriptor. The reserve must be free for the next time.
        self.exhausted = len(descriptors) > usual or in_reserve > _reserve() // 4
        return list(filter(None, found.values()))

    def shut_down(self, connections: Iterable[Accepted]) -> None:
        """granian then reads the end of each, and closes it."""
        for accepted in connections:
            self._known[accepted.inode] = None
            with (
                contextlib.suppress(OSError),
                self._duplicate(accepted.descriptor, accepted.inode) as link,
            ):
                link.shutdown(socket.SHUT_RDWR)

    def manage_reserve(self) -> None:
        """Gets granian going again once it is out of descriptors.

        It does not count connections before their TLS handshake. When `accept` fails it tries
        again at once, and attends to no handshake, not even to close it, until the backlog is
        empty. So newcomers are kept out for a moment, and the backlog gets the reserve.
        """
        if self.exhausted == self._reserve_given:
            return
        if self.exhausted:
            log.warning("out of file descriptors (%d); new connections wait", _hard_limit())
            self._steer(steering.pause)
            _set_limit(_hard_limit())
        else:
            _set_limit(usual_limit())
            self._steer(steering.resume)
        self._reserve_given = self.exhausted

    def _steer(self, action: Callable[[socket.socket], None]) -> None:
        for descriptor, inode in self._listeners:
            with contextlib.suppress(OSError), self._duplicate(descriptor, inode) as listener:
                action(listener)

    def _examine(self, descriptor: int, inode: int, port: int) -> Accepted | None:
        with self._duplicate(descriptor, inode) as link:
            if not _is_tcp(link) or link.getsockname()[1] != port:
                return None
            if link.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                self._listeners.append((descriptor, inode))
                return None
            return Accepted(descriptor, inode, link.getpeername()[:2])

    @contextlib.contextmanager
    def _duplicate(self, descriptor: int, inode: int) -> Iterator[socket.socket]:
        """A duplicate, so that a number which is reused meanwhile cannot be mistaken."""
        _check_inode(descriptor, inode)
        os.dup2(descriptor, self._probe.fileno(), inheritable=False)
        try:
            _check_inode(self._probe.fileno(), inode)
            yield self._probe
        finally:
            os.dup2(self._placeholder.fileno(), self._probe.fileno(), inheritable=False)


def _open_descriptors() -> Sequence[int]:
    try:
        return [int(name) for name in os.listdir("/proc/self/fd")]  # noqa: PTH208
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        return range(_hard_limit())


def _check_inode(descriptor: int, inode: int) -> None:
    if os.fstat(descriptor).st_ino != inode:
        raise OSError(errno.EBADF, "the descriptor was reused")


def _is_tcp(link: socket.socket) -> bool:
    return link.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_TCP

"""What the three daemons share: start-up, signals, sockets and systemd's protocol."""

import array
import asyncio
import contextlib
import fcntl
import logging
import os
import resource
import signal
import socket
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from idmx_milter import __version__
from idmx_milter.runtime.errors import OperatorError
from idmx_milter.runtime.state_directory import own_directory

log = logging.getLogger(__name__)


class Daemon:
    """Create it first, so that an early signal is not fatal; call `serve` when ready."""

    def __init__(self, config_path: Path, testing: bool) -> None:
        self._config_path = config_path
        self._testing = testing
        self._stopping = asyncio.Event()
        self._reload_wanted = asyncio.Event()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self.stop)
        loop.add_signal_handler(signal.SIGINT, self.stop)
        loop.add_signal_handler(signal.SIGHUP, self._reload_wanted.set)
        os.umask(0o077)
        _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))

    def stop(self) -> None:
        self._stopping.set()

    async def serve(self, reload: Callable[[], Awaitable[None]]) -> None:
        """Runs until told to stop. `reload` is called on SIGHUP, and may refuse by raising."""
        if self._testing:
            log.warning("[testing] is set in %s; do not use it for real mail", self._config_path)
        log.info("started, version %s", __version__)
        notify("READY=1")
        chores = [asyncio.create_task(_feed_watchdog()), asyncio.create_task(self._reload(reload))]
        await self._stopping.wait()
        notify("STOPPING=1")
        log.info("stopping")
        for chore in chores:
            chore.cancel()

    async def _reload(self, reload: Callable[[], Awaitable[None]]) -> None:
        while await self._reload_wanted.wait():
            self._reload_wanted.clear()
            try:
                await reload()
            except (OperatorError, OSError) as error:
                log.error("keeping the old settings: %s", error)
            except Exception:
                log.exception("keeping the old settings")
            else:
                log.info("reloaded %s", self._config_path)


def work_in_batches() -> None:
    """On a busy host, an event then no longer interrupts Postfix. Later threads inherit it."""
    with contextlib.suppress(OSError):  # musl and some containers refuse it
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


async def _feed_watchdog() -> None:
    if microseconds := int(os.environ.get("WATCHDOG_USEC", 0)):
        while True:
            notify("WATCHDOG=1")
            await asyncio.sleep(microseconds / 1e6 / 4)


def notify(state: str, descriptors: Sequence[int] = ()) -> None:
    """sdnotify(3)."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link, contextlib.suppress(OSError):
            path = "\0" + address[1:] if address.startswith("@") else address
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
            link.sendmsg([state.encode()], rights if descriptors else [], socket.MSG_DONTWAIT, path)


class InstanceLock:
    def __init__(self, directory: Path, name: str) -> None:
        self._path, self._name = directory / f"{name}.lock", name
        self._descriptor = self._take()

    async def keep(self) -> None:
        """One round of a chore: a lock on a deleted file keeps nobody out."""
        if not self._path.exists():
            own_directory(self._path.parent)
            old, self._descriptor = self._descriptor, self._take()
            os.close(old)

    def close(self) -> None:
        os.close(self._descriptor)

    def _take(self) -> int:
        descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise OperatorError(f"another 'postfix-idmx {self._name}' is running") from None
        return descriptor


def only_instance(directory: Path, name: str) -> contextlib.AbstractContextManager[InstanceLock]:
    """Holds a lock, so that a socket file found at start-up is known to be stale."""
    require_directory(directory)
    return contextlib.closing(InstanceLock(directory, name))


def require_directory(directory: Path) -> None:
    if not directory.is_dir():
        raise OperatorError(f"{directory} is missing; run 'postfix-idmx setup'")


def listen_for_postfix(path: Path) -> socket.socket:
    """The directory is set-group-ID, which gives the socket Postfix's group."""
    listener, new = socket.socket(socket.AF_UNIX), path.with_name(f".{os.getpid()}")
    try:
        new.unlink(missing_ok=True)
        listener.bind(str(new))
        new.chmod(0o660)
        listener.listen(1024)
        new.rename(path)  # so that an earlier listener's clients find no gap
    except OSError as error:
        new.unlink(missing_ok=True)
        raise OperatorError(f"cannot listen on {path}: {error.strerror}") from None
    return listener

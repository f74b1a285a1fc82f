"""The links by which Postfix reaches the LMTP socket: one for each domain in the routes table."""

import contextlib
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

from idmx_milter.config.model import Config
from idmx_milter.discovery import store
from idmx_milter.discovery.table import RoutesTable
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.instance import PostfixError
from idmx_milter.postfix.settings.snapshot import SnapshotWatcher
from idmx_milter.protocol.domain import Domain
from idmx_milter.runtime.database import Database

_SWEEP_EVERY = 3000
_NUMBERED_LANES = "idmx/lane"  # those of release 0.1.0


def make_lanes(queue_directory: Path, domains: Iterable[Domain] = ()) -> None:
    directory = queue_directory / names.LANES
    directory.mkdir(exist_ok=True)
    directory.chmod(0o755)
    for lane in _lanes_for(domains):
        with contextlib.suppress(FileExistsError):
            (queue_directory / lane).symlink_to(Path("..") / Path(names.LMTP_SOCKET).name)


def _lanes_for(domains: Iterable[Domain]) -> set[str]:
    return {names.lane(0), *map(names.lane, domains)}


class LaneSweeper:
    """Removes a link at the second sweep that finds it unused.

    Until then the queue manager may still have its name in memory.
    """

    def __init__(self, queue_directory: Path) -> None:
        self._queue_directory = queue_directory
        self._unused: set[str] = set()

    def sweep(self, routed: Iterable[Domain]) -> None:
        links = (self._queue_directory / names.LANES).iterdir()
        present = {f"{names.LANES}/{link.name}" for link in links}
        unused = present - _lanes_for(routed)
        for lane in unused & self._unused:
            (self._queue_directory / lane).unlink()
        if _NUMBERED_LANES in self._unused:
            shutil.rmtree(self._queue_directory / _NUMBERED_LANES, ignore_errors=True)
        self._unused = unused | {_NUMBERED_LANES}

    def spare(self, domains: Iterable[Domain]) -> None:
        self._unused.difference_update(map(names.lane, domains))


class TableWithLanes(RoutesTable):
    """Makes a domain's link before its entry, so no route ever names a link that is missing."""

    def __init__(self, config: Config, watcher: SnapshotWatcher, database: Database) -> None:
        super().__init__(watcher.postfix, config.routes_table)
        self._queue_directory = watcher.snapshot.settings.queue_directory
        self._sweeper = LaneSweeper(self._queue_directory)
        self._swept_at = time.monotonic() - _SWEEP_EVERY
        listed = store.read_routes(database.reader, "listed")
        make_lanes(self._queue_directory, (route.domain for route in listed))

    async def add(self, domains: Iterable[Domain]) -> None:
        domains = list(domains)
        self._link(domains)
        await super().add(domains)
        if time.monotonic() - self._swept_at >= _SWEEP_EVERY:
            self._link(routed := await self.domains())
            self._sweeper.sweep(routed)
            self._swept_at = time.monotonic()

    def _link(self, domains: list[Domain] | set[Domain]) -> None:
        self._sweeper.spare(domains)
        try:
            make_lanes(self._queue_directory, domains)
        except OSError as error:
            raise PostfixError(f"cannot make a link in {names.LANES}: {error.strerror}") from None

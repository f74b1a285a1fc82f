"""Keeps the border's record true while the milter runs."""

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass, replace

from idmx_milter.config.live import LiveConfig
from idmx_milter.config.model import Network
from idmx_milter.postfix.border import backlog, record
from idmx_milter.postfix.border.gaps import OLD_HEADER_CHECKS, Gap, find_gaps
from idmx_milter.postfix.border.record import BorderRecord
from idmx_milter.postfix.direct.header_checks import keeps_received
from idmx_milter.postfix.settings.instance import PostfixError
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot, SnapshotWatcher

log = logging.getLogger(__name__)

_LONGEST_BLINK = 10  # after a longer stall, the rule may have gone and come back unseen
_TIME_TO_RELOAD = 1  # for whoever has put the rule in
_SHORTEST_REST, _LONGEST_REST = 5, 3600  # between listings of the queue, or after an error
_LAST_HAND_BACK = 7 * 86_400  # after so long, a new message is no filter's copy of an old one


@dataclass(frozen=True)
class _Sight:
    snapshot: PostfixSnapshot
    strangers: tuple[Network, ...]
    edition: str
    gap: Gap | None
    unreadable: bool  # the gap is only that we cannot tell
    at: float


class BorderWatch:
    def __init__(self, config: LiveConfig, watcher: SnapshotWatcher) -> None:
        """Blocks, so that the first message finds a record. It lists no queue."""
        self._config, self._watcher = config, watcher
        self._path = record.record_path(watcher.snapshot.settings)
        self._record: BorderRecord | None = None
        self._file_stamp: object = None
        self._editions: set[str] = set()  # those seen since the last gap or stall
        self._turn = asyncio.Lock()
        self._looked_at, self._list_at = time.monotonic(), 0.0
        self._sight = sight = _see(watcher.snapshot, config.current.outbound.strangers)
        self._note(sight, None)
        if not (self._gap(sight) or self._valid_record()):
            self._store(_begin(sight))
        with contextlib.suppress(OSError):  # where 0.2.0 kept its record
            (config.current.outbound_dir / self._path.name).unlink()

    async def current(self) -> Gap | BorderRecord | None:
        """None if the rule has only just come into force. Raises PostfixError."""
        sight = await self._look()
        return self._gap(sight) or self._valid_record()

    def _gap(self, sight: _Sight) -> Gap | None:
        needs_setup = sight.snapshot.header_checks_are_newer and not self._valid_record()
        return sight.gap or (OLD_HEADER_CHECKS if needs_setup else None)

    async def watch(self) -> None:
        """One round of a chore."""
        sight = await self._look()
        if self._gap(sight):
            return
        known, stamp = self._valid_record(), self._file_stamp
        if not known and time.monotonic() - sight.at < _TIME_TO_RELOAD:
            return
        if not known or _lacks_date(known) or self._may_list(known):
            latest = await asyncio.to_thread(self._advance, known, sight)
            if self._sight is not sight or self._stamp_file() != stamp:
                return  # the files have changed meanwhile, or setup has been here
        else:
            latest = known
        latest = replace(latest, edition=sight.edition)
        if latest != known or not stamp:
            self._store(latest)

    def _may_list(self, known: BorderRecord) -> bool:
        return known.backlog != frozenset() and time.monotonic() >= self._list_at

    def _advance(self, known: BorderRecord | None, sight: _Sight) -> BorderRecord:
        """Blocks."""
        snapshot = sight.snapshot
        if not known:
            self._list_at = 0
            return _begin(sight)
        if _lacks_date(known):
            return record.without_ended_sessions(known, snapshot)
        assert known.since
        try:
            if known.backlog is None:
                return replace(known, backlog=backlog.take(snapshot))
            before = known.since + _LAST_HAND_BACK
            return replace(known, backlog=backlog.remaining(known.backlog, snapshot, before))
        except (PostfixError, OSError) as error:
            log.warning("cannot tell which mail was queued before the border: %s", error)
            return known
        finally:
            rest = min(max(_SHORTEST_REST, time.time() - known.since), _LONGEST_REST)
            self._list_at = time.monotonic() + rest

    async def _look(self) -> _Sight:
        await self._watcher.current()
        if self._is_outdated():
            async with self._turn:
                if self._is_outdated():
                    strangers = self._config.current.outbound.strangers
                    sight = await asyncio.to_thread(_see, self._watcher.snapshot, strangers)
                    self._sight, earlier = sight, self._sight
                    self._note(sight, earlier)
        if not self._sight.unreadable:
            self._looked_at = time.monotonic()
        return self._sight

    def _is_outdated(self) -> bool:
        sight = self._sight
        return (
            sight.snapshot is not self._watcher.snapshot
            or sight.strangers != self._config.current.outbound.strangers
            or (sight.unreadable and time.monotonic() - sight.at > _SHORTEST_REST)
        )

    def _note(self, sight: _Sight, earlier: _Sight | None) -> None:
        gap, earlier_gap = sight.gap, earlier and earlier.gap
        if gap and gap != earlier_gap:
            log.warning("signing nothing, so all mail goes by SMTP: %s; %s", gap.cause, gap.remedy)
        elif earlier_gap and not (gap or sight.snapshot.header_checks_are_newer):
            log.info("signing again: Postfix marks mail from outside")
        stalled = time.monotonic() - self._looked_at > _LONGEST_BLINK
        if stalled or (earlier and earlier.strangers != sight.strangers):
            self._editions.clear()
        if not gap:
            self._editions.add(sight.edition)
        elif not sight.unreadable:
            self._editions.clear()
            self._store(None)

    def _valid_record(self) -> BorderRecord | None:
        if (stamp := self._stamp_file()) != self._file_stamp:
            self._file_stamp = stamp
            self._record = record.read_record(self._path) or self._record
        return self._record if self._record and self._record.edition in self._editions else None

    def _store(self, latest: BorderRecord | None) -> None:
        """If the disk fails, memory serves until the milter ends."""
        self._record = latest
        with contextlib.suppress(OSError):
            if latest:
                record.write_record(self._path, latest)
            else:
                self._path.unlink()
        self._file_stamp = self._stamp_file()

    def _stamp_file(self) -> tuple[int, int] | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns


def _begin(sight: _Sight) -> BorderRecord:
    dated = keeps_received(sight.snapshot)
    return record.begin(sight.snapshot, sight.edition, dated, by_setup=False)


def _lacks_date(known: BorderRecord) -> bool:
    """One in the future is from before the clock was set back."""
    return known.since is None or known.since > time.time()


def _see(snapshot: PostfixSnapshot, strangers: tuple[Network, ...]) -> _Sight:
    """Blocks."""
    try:
        edition = record.edition_of(snapshot.postfix.config_dir)
        gap = next(iter(find_gaps(snapshot, strangers)), None)
    except (PostfixError, OSError) as error:
        gap = Gap(str(error), "see 'postfix-idmx doctor'")
        return _Sight(snapshot, strangers, "", gap, True, time.monotonic())
    return _Sight(snapshot, strangers, edition, gap, False, time.monotonic())

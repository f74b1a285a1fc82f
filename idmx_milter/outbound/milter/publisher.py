"""Keeps the snapshot that libmilter's threads read up to date."""

from idmx_milter.config.live import LiveConfig
from idmx_milter.outbound.delivery.pacing import Pacing
from idmx_milter.outbound.milter.ports import PortChecks
from idmx_milter.outbound.milter.prefetch import RoutePrefetch
from idmx_milter.outbound.milter.triage import MilterSnapshot
from idmx_milter.postfix.settings.snapshot import SnapshotWatcher


class SnapshotPublisher:
    def __init__(
        self,
        config: LiveConfig,
        watcher: SnapshotWatcher,
        prefetch: RoutePrefetch,
        ports: PortChecks,
        pacing: Pacing,
    ) -> None:
        self._config = config
        self._watcher = watcher
        self._prefetch = prefetch
        self._ports = ports
        self._pacing = pacing
        self._snapshot = MilterSnapshot(config.current, watcher.snapshot)

    def latest(self) -> MilterSnapshot:
        """For any thread. What was learnt under other settings of Postfix is left out."""
        known = self._snapshot
        return known if known.postfix.is_current() else MilterSnapshot(known.config, known.postfix)

    async def publish(self) -> None:
        """One round of a chore."""
        postfix = self._watcher.snapshot
        self._snapshot = MilterSnapshot(
            self._config.current,
            postfix,
            self._prefetch.without_idmx(postfix),
            self._pacing.slow_domains(),
            self._ports.held(postfix, self._config.current.outbound.direct_despite),
        )

"""Tells the log and Prometheus when a part of the wiring goes missing, and when it is back."""

import logging

from idmx_milter.config.live import LiveConfig
from idmx_milter.config.model import Config
from idmx_milter.postfix import wiring_faults
from idmx_milter.postfix.routing.required import conflicts
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot, SnapshotWatcher
from idmx_milter.postfix.settings.threads import ask_tables

log = logging.getLogger(__name__)


class WiringWatch:
    def __init__(self, config: LiveConfig, watcher: SnapshotWatcher) -> None:
        self._config = config
        self._watcher = watcher
        self._checked: tuple[PostfixSnapshot, Config] | None = None
        self._told: list[str] = []

    async def check(self) -> None:
        """One round of a chore."""
        postfix, config = await self._watcher.current(), self._config.current
        if self._checked == (postfix, config):
            return
        strangers = config.outbound.strangers
        faults = await ask_tables(lambda: wiring_faults.sending_faults(postfix, strangers))
        faults["required"] = await ask_tables(
            lambda: next(conflicts(config.outbound, postfix), None)
        )
        wiring_faults.publish(faults)
        causes = list(filter(None, faults.values()))
        if causes and causes != self._told:
            log.warning("Postfix is not fully wired: %s; run 'postfix-idmx doctor'", causes[0])
        elif self._told and not causes:
            log.info("Postfix is fully wired again")
        self._checked, self._told = (postfix, config), causes

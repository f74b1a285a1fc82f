"""Faults of this host that defer a message, such as a full disk."""

import logging
import sqlite3
from collections.abc import Sequence

from idmx_milter.outbound import counts
from idmx_milter.outbound.delivery.waker import Waker
from idmx_milter.outbound.message.mail import Mail
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.errors import OperatorError
from idmx_milter.runtime.recovery import RecoveringDatabase

log = logging.getLogger(__name__)


class LocalFaults:
    def __init__(self, databases: Sequence[RecoveringDatabase], waker: Waker) -> None:
        self._databases = databases
        self._waker = waker

    def defer(self, mail: Mail, error: Exception) -> str:
        """`report`, for a message that has no entry in the ledger to be woken by."""
        self._waker.follow_fault(mail.identity.queue_id)
        return self.report(mail.identity.queue_id, error)

    def report(self, queue_id: str, error: Exception) -> str:
        """Logs it, and returns the text for Postfix."""
        expected = isinstance(error, OSError | sqlite3.Error | OperatorError)
        log.error(
            "%s: deferred: %s", queue_id or "NOQUEUE", error, exc_info=None if expected else error
        )
        counts.LOCAL_ERRORS.inc()
        self.suspect_files(error)
        return sanitize(f"local problem in postfix-idmx: {error}")

    def suspect_files(self, error: Exception) -> None:
        for database in self._databases:
            database.suspect(error)

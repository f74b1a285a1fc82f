"""Finds the test message in Postfix's queue, where no log tells its queue ID."""

import time

from idmx_milter.admin.send.message import TrialMessage
from idmx_milter.admin.trace.waits import AT_REST
from idmx_milter.postfix.queue import Queued, list_queue
from idmx_milter.postfix.settings.instance import Postfix, PostfixError


class QueueTrail:
    """Make it before the message is submitted."""

    def __init__(self, message: TrialMessage, postfix: Postfix) -> None:
        self._message = message
        self._postfix = postfix
        self._since = int(time.time()) - 1
        self._has_tag: dict[str, bool] = {}

    def copies(self) -> list[Queued]:
        """One that is on the move may be another message to the same recipient."""
        return list(filter(self._may_be_ours, list_queue(self._postfix)))

    def _may_be_ours(self, queued: Queued) -> bool:
        if queued.arrived < self._since or not queued.sender:  # a bounce quotes the subject
            return False
        if not any(self._message.is_for(address) for address, _ in queued.recipients):
            return False
        if queued.queue not in AT_REST:
            return True  # postcat takes a second to fail on a file that has moved
        if queued.queue_id not in self._has_tag:
            try:
                header = self._postfix.run("postcat", "-qh", queued.queue_id)
            except PostfixError:
                return False
            self._has_tag[queued.queue_id] = self._message.tag in header
        return self._has_tag[queued.queue_id]

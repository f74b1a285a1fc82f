"""Whose mail we sign: all but that whose sender a stranger may have chosen.

Postfix marks a stranger's mail as it comes in. The lack of a mark proves something only if the
rule was in force when the message came.
"""

import functools
import re
from collections.abc import Sequence

from idmx_milter.config.live import LiveConfig
from idmx_milter.outbound.border_watch import BorderWatch
from idmx_milter.outbound.message.mail import Address, Mail
from idmx_milter.outbound.message.trace import arrivals
from idmx_milter.postfix.border import backlog, marks
from idmx_milter.postfix.border.gaps import Gap
from idmx_milter.postfix.border.record import BorderRecord
from idmx_milter.postfix.settings.instance import PostfixError
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot, SnapshotWatcher

# The bridge's two fields. It keeps its sessions with Postfix, which may be older than the rule.
_BRIDGED = re.compile(
    rb"Received: from \S+ \(\S+\) by \S+ with IDMX |Authentication-Results: \S+; idmx=pass "
)
_OUTSIDE = "a stranger, who did not log in, used this sender address"
_OLD = "it may have been queued before Postfix marked mail from outside"


class Trust:
    def __init__(self, config: LiveConfig, watcher: SnapshotWatcher) -> None:
        """Blocks."""
        self._watcher = watcher
        self._border = BorderWatch(config, watcher)
        self.watch = self._border.watch

    async def objection(
        self, mail: Mail, trusted_before: bool, recipients: Sequence[Address] = ()
    ) -> str | None:
        """Why the message is not ours to sign, if it is not."""
        if is_from_stranger(mail, self._watcher.snapshot):
            return _OUTSIDE
        if trusted_before:
            return None
        try:
            border = await self._border.current()
        except (PostfixError, OSError) as error:
            return f"we cannot tell whether a stranger sent it: {error}"
        if isinstance(border, Gap):
            return f"Postfix may not mark a stranger's mail: {border.cause}"
        return _OLD if may_be_old(mail, recipients, border, self._watcher.snapshot) else None


def is_from_stranger(mail: Mail, postfix: PostfixSnapshot) -> bool:
    """Whether it came from outside, and no forwarder of ours has given it its sender."""
    fields = mail.content.fields()
    if not (found := marks.marks_in(fields)):
        return any(map(_BRIDGED.match, fields))
    mailbox = mail.sender.mailbox if mail.sender else None
    return not mailbox or _offers_verp(postfix) or not marks.is_forwarded(mailbox.local, found)


def may_be_old(
    mail: Mail, recipients: Sequence[Address], record: BorderRecord | None, postfix: PostfixSnapshot
) -> bool:
    if record is None or record.since is None or record.backlog is None:
        return True
    if any(date < record.since for date in arrivals(mail.content.fields(), _hostnames(postfix))):
        return True
    written = (recipient.written for recipient in recipients)
    return not record.backlog.isdisjoint(backlog.labels(mail.written_sender, written))


@functools.lru_cache(1)
def _hostnames(postfix: PostfixSnapshot) -> set[str]:
    return {postfix.settings.seen_by(s)["myhostname"] for s in postfix.settings.services}


@functools.lru_cache(1)
def _offers_verp(postfix: PostfixSnapshot) -> bool:
    """To strangers. It puts their recipient into the sender, and so can give that any shape."""
    settings = postfix.settings
    trusted = {*settings.items("mynetworks"), "127.0.0.1", "127.0.0.0/8", "[::1]", "localhost"}
    views = (settings.seen_by(s) for s in settings.services if s.command == "smtpd")
    return not all(
        trusted.issuperset(view.items("smtpd_authorized_verp_clients")) for view in views
    )

"""Whose mail we sign: all but that whose sender of ours a stranger may have chosen.

Postfix marks such mail as it comes in. The lack of a mark proves something only if the rule
covers the sender, and was in force when the message came.
"""

import asyncio
import re
import time
from collections.abc import Sequence

from idmx_milter.config.live import LiveConfig
from idmx_milter.outbound.message.mail import Address, Mail
from idmx_milter.outbound.unsigned import no_key
from idmx_milter.postfix.border.gaps import Border
from idmx_milter.postfix.border.rule import MARK_NAME
from idmx_milter.postfix.border.watch import BorderWatch
from idmx_milter.postfix.settings.instance import PostfixError
from idmx_milter.postfix.settings.snapshot import SnapshotWatcher
from idmx_milter.postfix.settings.threads import ask_tables
from idmx_milter.protocol.domain import Domain, spellings
from idmx_milter.runtime.caches import LookupCache

_MARK = re.compile(rb"(?i)%s[ \t]*:" % MARK_NAME.encode())
# The bridge's two fields. Each names the domain that signed the request.
_BRIDGED = re.compile(
    rb"Received: from ([a-z0-9.-]{1,253}) \(\S+\) by \S+ with IDMX "
    rb"|Authentication-Results: \S+; idmx=pass header\.d=([a-z0-9.-]{1,253})"
)
_ROUTE = re.compile("[%!@]")
_MOST_BRIDGES = 10
_LONGEST_BLINK = 10  # after a longer stall, the rule may have gone and come back unseen
_COVERAGE_LIFETIME = 5  # so long after a domain has left a table, we still count on the mark
_ABSENCE_LIFETIME = 60
_LONG_QUEUE = 1000
_REST_FOR_EACH = 0.002  # seconds for a queued message; about ten times what listing it takes
_OUTSIDE = "a stranger, who did not log in, used this sender address"


class Trust:
    def __init__(self, config: LiveConfig, watcher: SnapshotWatcher) -> None:
        """Blocks, so that the backlog is known before the first message comes."""
        self._watcher = watcher
        self._watch = BorderWatch(config.current.outbound_dir, watcher.snapshot)
        self._looked_at, self._missed_edits = time.monotonic(), False
        self._turn = asyncio.Lock()
        self._no_listing_until = 0.0
        self._coverage: LookupCache[tuple[Border, Domain], bool] = LookupCache(_look_up)

    async def objection(
        self, mail: Mail, trusted_before: bool, recipients: Sequence[Address] = ()
    ) -> str | None:
        """Why the message is not ours to sign, if it is not."""
        fields = mail.content.fields()
        if any(map(_MARK.match, fields)):
            return _OUTSIDE
        try:
            await self._review(False)
            if await self._was_bridged_as_ours(fields):
                return _OUTSIDE
            return None if trusted_before else await self._doubt(mail)
        except (PostfixError, OSError) as error:
            return None if trusted_before else f"we cannot tell whether a stranger sent it: {error}"

    async def watch(self) -> None:
        """One round of a chore."""
        await self._review(self._watch.is_due())

    async def _review(self, even_if_unchanged: bool) -> None:
        now = time.monotonic()
        stalled, self._looked_at = now - self._looked_at > _LONGEST_BLINK, now
        if stalled and not self._watch.snapshot.is_current():
            self._missed_edits = True
        if await self._watcher.current() is not self._watch.snapshot or even_if_unchanged:
            async with self._turn:
                snapshot = self._watcher.snapshot
                if snapshot is not self._watch.snapshot or self._watch.is_due():
                    missed, self._missed_edits = self._missed_edits, False
                    await asyncio.to_thread(self._watch.review, snapshot, missed)

    async def _doubt(self, mail: Mail) -> str | None:
        """Why a stranger's message might lack the mark."""
        if gap := self._watch.gap:
            return f"Postfix may not mark a stranger's mail: {gap.cause}"
        border = self._watch.border
        if mail.sender is None or mail.sender.mailbox is None:
            return None  # the null sender is ours, and IDMX cannot carry the other
        assert border
        domain = mail.sender.mailbox.domain
        local, _, written = mail.sender.written.rpartition("@")
        # Postfix looks such a sender up under another domain than the one we would sign for.
        if _ROUTE.search(local) or written.encode().lower().decode() not in spellings(domain):
            return "its sender address has %, ! or a quoted @, or an unusual spelling of its domain"
        if not await self._covers(border, domain):
            await self._dismiss(domain)
            return no_key(domain)
        if mail.queued or border.has_filter:
            if not border.names(domain):
                await self._admit(domain)
            sender = f"{mail.sender.mailbox.local}@{written}".lower()
            if await self._may_be_old(None if border.changes_senders else sender):
                return "it may have been queued before Postfix marked mail from outside"
        return None

    async def _covers(self, border: Border, domain: Domain) -> bool:
        return await self._coverage.get((border, domain))

    async def _admit(self, domain: Domain) -> None:
        if domain not in self._watch.admitted:
            async with self._turn:
                if domain not in self._watch.admitted:
                    await asyncio.to_thread(self._watch.admit, domain)

    async def _dismiss(self, domain: Domain) -> None:
        if domain in self._watch.admitted:
            async with self._turn:
                await asyncio.to_thread(self._watch.dismiss, domain)

    async def _was_bridged_as_ours(self, fields: list[bytes]) -> bool:
        """By `inject = "sendmail"` such mail passes no smtpd, and gets no mark."""
        border = self._watch.border
        stamps = filter(None, map(_BRIDGED.match, fields))
        domains = {Domain((stamp[1] or stamp[2]).decode()) for stamp in stamps}
        if len(domains) > _MOST_BRIDGES:  # each may cost a lookup
            return True
        return any([await self._covers(border, domain) for domain in domains if border])

    async def _may_be_old(self, sender: str | None) -> bool:
        """The message is active now, so it is of the backlog only if one of that is active.

        Listing a long queue for each message would stall it, so for a while all count as old.
        """
        watch, asked_at = self._watch, time.monotonic()
        if not watch.backlog.has(sender):
            return False
        if asked_at < self._no_listing_until:
            return True
        async with self._turn:
            if watch.backlog.has(sender) and watch.surveyed_at < asked_at:
                if asked_at < self._no_listing_until:  # it came during the listing
                    return True
                await asyncio.to_thread(watch.survey)
                if watch.queue_length > _LONG_QUEUE:
                    self._no_listing_until = time.monotonic() + watch.queue_length * _REST_FOR_EACH
            return watch.backlog.is_delivering(sender)


async def _look_up(key: tuple[Border, Domain]) -> tuple[bool, float]:
    border, domain = key
    covered = await ask_tables(lambda: border.covered([domain]))
    return bool(covered), _COVERAGE_LIFETIME if covered else _ABSENCE_LIFETIME

"""Whose mail we sign: never that of an outside client that did not authenticate."""

import asyncio
from pathlib import Path

from idmx_milter.outbound.message.mail import Mail
from idmx_milter.postfix.snapshot import PostfixSnapshot, SnapshotWatcher


class Trust:
    def __init__(self, directory: Path, watcher: SnapshotWatcher) -> None:
        self._directory = directory
        self._watcher = watcher

    async def objection(self, mail: Mail, trusted_before: bool) -> str | None:
        """Why the message is not ours to sign, if it is not."""
        source = None if trusted_before else await _outside_source(mail, self._watcher.snapshot)
        return source and f"it came from {source} without authentication"

    async def watch(self) -> None:
        """One round of a chore."""
        await self._watcher.current()


async def _outside_source(mail: Mail, snapshot: PostfixSnapshot) -> str | None:
    """Where the message came from, if that is outside.

    XFORWARD forgets the client once mail has passed a pipe or a filter, so each Received
    field of this host counts too. A forged one can only send a message by SMTP.
    """
    if mail.trace.came_by_idmx:
        return "another domain"
    for hop_client in mail.trace.anonymous_clients:
        if not await _in_mynetworks(hop_client, snapshot):
            return hop_client or "an unknown client"
    client = mail.forwarded_client
    if client and not await _in_mynetworks(client, snapshot):
        login = (mail.forwarded_id, client, True)
        hops = ((hop.queue_id, hop.client, hop.authenticated) for hop in mail.trace.hops)
        return None if login in hops else client
    if mail.trace.hops:
        return None
    # The operator strips Received, so outside mail that was handed back looks like our own.
    handed_back = (
        mail.trace.was_delivered or snapshot.has_filter or (snapshot.has_pipe and not client)
    )
    return "a source that no Received field names" if handed_back else None


async def _in_mynetworks(address: str, snapshot: PostfixSnapshot) -> bool:
    if snapshot.networks.needs_lookups:
        return await asyncio.to_thread(snapshot.networks.trusts, address)
    return snapshot.networks.trusts(address)

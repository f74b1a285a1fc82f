"""Whose mail we sign: never that of an outside client that did not authenticate."""

import asyncio

from idmx_milter.outbound.ledger import Ledger
from idmx_milter.outbound.mail import Mail
from idmx_milter.postfix.view import View


async def outside_source(mail: Mail, view: View, ledger: Ledger) -> str | None:
    """Where the message came from, if that is outside.

    XFORWARD forgets the client once mail has passed a pipe or a filter, so each Received
    field of this host counts too. A forged one can only send a message by SMTP.
    """
    if mail.trace.came_by_idmx:
        return "another domain"
    for hop_client in mail.trace.anonymous_clients:
        if not await _in_mynetworks(hop_client, view):
            return hop_client or "an unknown client"
    client = mail.forwarded_client
    if client and not await _in_mynetworks(client, view):
        return None if await _logged_in(mail, client, ledger) else client
    if mail.trace.hops:
        return None
    # The operator strips Received, so outside mail that was handed back looks like our own.
    handed_back = mail.trace.was_delivered or view.has_filter or (view.has_pipe and not client)
    return "a source that no Received field names" if handed_back else None


async def _logged_in(mail: Mail, client: str, ledger: Ledger) -> bool:
    """A sender can forge a Received field, but cannot know the queue ID to put in it."""
    login = (mail.forwarded_id, client, True)
    if any((hop.queue_id, hop.client, hop.authenticated) == login for hop in mail.trace.hops):
        return True
    queue_ids = {mail.forwarded_id, *(hop.queue_id for hop in mail.trace.hops[:2])} - {""}
    for queue_id in queue_ids:
        if await ledger.is_authenticated(queue_id, client):
            return True
    return False


async def _in_mynetworks(address: str, view: View) -> bool:
    if view.networks.needs_lookups:
        return await asyncio.to_thread(view.networks.trusts, address)
    return view.networks.trusts(address)

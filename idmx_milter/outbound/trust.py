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
    clients = [hop.client for hop in mail.trace.hops if not hop.authenticated]
    for client in clients:
        if client is not None and not await _in_mynetworks(client, view):
            return client or "an unknown client"
    client = mail.forwarded_client
    if client is None or await _in_mynetworks(client, view):
        return None
    queue_ids = {mail.forwarded_id, *(hop.queue_id for hop in mail.trace.hops[:1])}
    for queue_id in queue_ids:
        if await ledger.is_authenticated(queue_id, client):
            return None
    return client


async def _in_mynetworks(address: str, view: View) -> bool:
    if view.networks.needs_lookups:
        return await asyncio.to_thread(view.networks.trusts, address)
    return view.networks.trusts(address)

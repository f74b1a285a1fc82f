"""What both injectors take and give, and what Postfix's replies mean in IDMX."""

import re
from dataclasses import dataclass
from typing import Protocol

from idmx_milter.inbound.inject.copies import RELAY_DENIED
from idmx_milter.inbound.inject.inflow import Inflow
from idmx_milter.inbound.inject.turns import Turn
from idmx_milter.inbound.refusal import Code
from idmx_milter.inbound.request import Address
from idmx_milter.postfix.smtp.client import Reply
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.mailbox import Mailbox
from idmx_milter.protocol.results import Status
from idmx_milter.protocol.trace import TraceStyle
from idmx_milter.runtime.spool import Spool

ROUTED = Reply(550, ("5.7.1 An address that holds %, ! or a quoted @ names a route",))
_ROUTING = re.compile("[%!@]")
# RFC 3463: bad mailbox, bad mailbox syntax, mailbox has moved
_NO_SUCH_MAILBOX = ("5.1.1", "5.1.3", "5.1.6")
# smtpd_client_message_rate_limit and smtpd_client_recipient_rate_limit have no code of their own.
_OVER_THE_RATE = ("4.7.1 Error: too much mail from ", "4.7.1 Error: too many recipients from ")


class Unavailable(Exception):
    """Postfix gave no verdict."""


@dataclass(frozen=True, slots=True)
class Arrival:
    address: Address
    signing_domain: Domain
    sender: Mailbox | None
    recipients: tuple[Mailbox, ...]
    content: Spool
    eight_bit: bool
    turn: Turn
    inflow: Inflow | None = None  # if the content is still growing


class Injector(Protocol):
    relay: str  # its name in the log
    trace_style: TraceStyle
    takes_inflow: bool

    async def inject(self, arrival: Arrival) -> list[Reply]:
        """The last word on each recipient; 2xx only if Postfix has the message on disk.

        Raises Unavailable, or a Refusal over Postfix's message rate or a verdict in doubt.
        """

    async def check(self, arrival: Arrival) -> list[Reply]:
        """Likewise, but nothing is delivered."""


def is_routed(recipient: Mailbox) -> bool:
    """Postfix would read another destination out of the local part."""
    return bool(_ROUTING.search(recipient.local))


def is_relay_denied(reply: Reply) -> bool:
    return reply.code in (RELAY_DENIED, RELAY_DENIED - 100)


def is_unknown_user(reply: Reply) -> bool:
    """Postfix may be set to refuse one with 450."""
    return not reply.ok and reply.dsn.endswith(".1.1")


def is_over_the_rate(reply: Reply) -> bool:
    return reply.lines[0].startswith(_OVER_THE_RATE)


def verdict(reply: Reply) -> tuple[Status, Code | None]:
    if reply.ok:
        return Status.ACCEPTED, None
    if reply.dsn.endswith(".2.2"):
        return Status.DEFERRED, Code.MAILBOX_FULL  # errors §2 makes it temporary
    if is_over_the_rate(reply):
        return Status.DEFERRED, Code.RATE_LIMITED
    if reply.code < 500:
        return Status.DEFERRED, Code.TEMPORARY_FAILURE
    if reply.dsn in _NO_SUCH_MAILBOX:
        return Status.REJECTED, Code.RECIPIENT_NOT_FOUND
    return Status.REJECTED, Code.POLICY_REJECTED

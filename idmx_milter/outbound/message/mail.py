"""A message as either smtpd hands it to the engine."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

from idmx_milter.outbound.message.content import MessageContent
from idmx_milter.outbound.message.identity import Trace, is_received
from idmx_milter.protocol.domain import Domain, typed_domain
from idmx_milter.protocol.mailbox import Mailbox


@dataclass(frozen=True, slots=True)
class Address:
    """An SMTP path, which IDMX may be unable to express."""

    written: str
    mailbox: Mailbox | None
    fault: str = ""

    @classmethod
    def parse(cls, written: str) -> "Address":
        try:
            return cls(written, Mailbox.from_smtp(written))
        except ValueError as error:
            return cls(written, None, str(error))

    @property
    def name(self) -> str:
        """The same for every spelling of one mailbox."""
        return str(self.mailbox) if self.mailbox else self.written

    @property
    def domain(self) -> Domain | None:
        return self.mailbox.domain if self.mailbox else domain_of(self.written)


def domain_of(address: str) -> Domain | None:
    _, at, domain = address.rpartition("@")
    try:
        return typed_domain(domain) if at else None
    except ValueError:
        return None


@dataclass(frozen=True)
class Mail:
    sender: Address | None
    content: MessageContent
    trace: Trace
    queued: bool  # False at the milter, where Postfix has not yet accepted it
    forwarded_client: str | None = None  # XFORWARD ADDR
    forwarded_id: str = ""  # XFORWARD IDENT: absent for local mail, stale after a filter
    parameters: tuple[str, ...] = ()  # of MAIL FROM, for the fallback

    @property
    def queue_id(self) -> str:
        """The best guess; empty if there is none."""
        return self.trace.hops[0].queue_id if self.trace.hops else self.forwarded_id

    @cached_property
    def fingerprint(self) -> bytes:
        """The same at both doors, in every retry and after `postsuper -r`."""
        sender = self.sender.name if self.sender else ""
        if origin := self.trace.origin:
            marks = [origin.queue_id.encode()]
        else:  # the operator strips Received, so only the other fields tell messages apart
            marks = [b"", *(field for field in self.content.fields() if not is_received(field))]
        parts = [self.content.body_sha256, sender.encode(errors="surrogateescape"), *marks]
        return hashlib.sha256(b"\r\n".join(parts)).digest()

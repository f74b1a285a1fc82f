"""A message as the milter or the transport hands it over for delivery."""

import time
from dataclasses import dataclass
from itertools import islice

from idmx_milter.outbound.message.content import MessageContent
from idmx_milter.outbound.message.identity import Identity, identify, identify_at_milter
from idmx_milter.outbound.message.trace import Trace, is_received, read_trace
from idmx_milter.postfix.direct.header_checks import keeps_received
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.protocol.domain import Domain, typed_domain
from idmx_milter.protocol.mailbox import Mailbox

# The milter posts a message with a Received field of its own, since it cannot see Postfix's.
# If it then leaves the request to the queue, this field of the queued message holds that one.
POSTED_AS = "X-IDMX-Received"


@dataclass(frozen=True, slots=True)
class Address:
    """An SMTP path, which IDMX may be unable to express."""

    written: str
    mailbox: Mailbox | None
    fault: str = ""
    parameters: tuple[str, ...] = ()  # of RCPT TO, for the fallback

    @classmethod
    def parse(cls, written: str, parameters: tuple[str, ...] = ()) -> "Address":
        try:
            return cls(written, Mailbox.from_smtp(written), "", parameters)
        except ValueError as error:
            return cls(written, None, str(error), parameters)

    @property
    def name(self) -> str:
        """The same for every spelling of one mailbox."""
        return str(self.mailbox) if self.mailbox else self.written

    @property
    def wants_success_report(self) -> bool:
        return any(p.startswith("NOTIFY=") and "SUCCESS" in p for p in self.parameters)

    @property
    def domain(self) -> Domain | None:
        return self.mailbox.domain if self.mailbox else domain_of(self.written)


def domain_of(address: str) -> Domain | None:
    _, at, domain = address.rpartition("@")
    try:
        return typed_domain(domain) if at else None
    except ValueError:
        return None


@dataclass(frozen=True, slots=True)
class Mail:
    sender: Address | None
    content: MessageContent
    trace: Trace
    identity: Identity
    queued: bool  # False at the milter, where Postfix has not yet accepted it
    has_fallen_back: bool  # it is the copy for SMTP, which `postsuper -r` has routed anew
    parameters: tuple[str, ...]  # of MAIL FROM, for the fallback

    @classmethod
    def read(
        cls,
        sender: Address | None,
        content: MessageContent,
        postfix: PostfixSnapshot,
        *,
        submission_id: str,
        queued: bool,
        helo: str = "",
        parameters: tuple[str, ...] = (),
    ) -> "Mail":
        content.finish()
        trace, name = (
            read_trace(content.fields(), postfix.postfix_uid),
            sender.name if sender else "",
        )
        if queued:
            identity = identify(name, content, trace, submission_id, keeps_received(postfix))
        else:
            identity = identify_at_milter(name, content, submission_id, int(time.time()))
        # The HELO name outlives a header check, and the Received field a filter.
        fell_back = helo.partition(".")[0] == names.FALLBACK_SMTPD or any(
            hop.fell_back for hop in trace.before_requeueing
        )
        return cls(sender, content, trace, identity, queued, fell_back, parameters)

    @property
    def written_sender(self) -> str:
        return self.sender.written if self.sender else ""

    def own_received(self) -> bytes | None:
        """The value of the Received field that the milter wrote for this very message."""
        name = POSTED_AS.encode() + b":" if self.queued else b"Received:"
        words = (b" (postfix-idmx) ", b" id %s;" % self.identity.submission_id.encode())
        for field in self.content.fields():
            if field.startswith(name) and all(word in field for word in words):
                return field.removeprefix(name)
        return None

    def as_first_posted(self) -> tuple[bytes, str | None]:
        """Its header block before any requeue, and a queue ID if no other message can have both.

        Short queue IDs are reused, but not within the second that a Received field names.
        """
        identity, own, requeues = self.identity, self.own_received(), self.trace.requeues
        is_postfixs = self.queued and identity.handles[requeues].proven
        replaced = bool(own) and self.queued
        added = requeues + replaced if is_postfixs or replaced else 0
        head = self.content.head
        for field in islice(filter(is_received, self.content.fields()), added):
            head = head.replace(field + b"\r\n", b"", 1)
        if replaced:
            note = b"%s:%s\r\n" % (POSTED_AS.encode(), own)
            head = b"Received:%s\r\n" % own + head.replace(note, b"", 1)
        if own or "z" in identity.submission_id:  # only long IDs have that letter
            return head, identity.submission_id
        return head, self.trace.hops[requeues].queue_id if is_postfixs else None

"""One message as the milter learns of it, stage by stage."""

import re
import time
from dataclasses import dataclass, field
from email.utils import formatdate

from idmx_milter.outbound.message.content import MessageContent
from idmx_milter.postfix.direct.header_checks import Disclosure
from idmx_milter.protocol.domain import Domain

# Postfix neither rewrites such an address nor fails to remove it.
_PLAIN = re.compile(r"<[\w+='-]+(?:\.[\w+='-]+)*@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+>", re.ASCII)
_HARMLESS_PARAMETER = re.compile(
    r"SIZE=.*|BODY=.*|SMTPUTF8|AUTH=.*|RET=.*|ENVID=.*|ORCPT=.*|NOTIFY=(?:FAILURE|DELAY|,)+", re.I
)


@dataclass(frozen=True, slots=True)
class SmtpPath:
    """The argument of MAIL FROM or RCPT TO."""

    written: str  # as the client sent it, and as Postfix wants it back for removal
    parameters: tuple[str, ...]

    @property
    def bare(self) -> str:
        return self.written.removeprefix("<").removesuffix(">")

    @property
    def is_plain(self) -> bool:
        """NOTIFY=SUCCESS and XVERP, for example, are for Postfix to act on."""
        simple = self.written == "<>" or _PLAIN.fullmatch(self.written)
        return bool(simple) and all(map(_HARMLESS_PARAMETER.fullmatch, self.parameters))


@dataclass(frozen=True, slots=True)
class Target:
    path: SmtpPath
    domain: Domain | None
    mailer: str | None  # the transport that Postfix has chosen; None for `sendmail` mail


@dataclass
class Submission:
    sender: SmtpPath
    client: str | None  # None for `sendmail` mail
    server_port: int | None
    authenticated: bool
    encrypted: bool
    arrived: float = field(default_factory=time.time)
    queue_id: str = ""
    patience: float = 0  # the seconds for which it may yet wait for us
    targets: list[Target] = field(default_factory=list)
    content: MessageContent | None = None
    posted_as: bytes | None = None  # our Received field, once a request may have it

    def received_field(self, hostname: str, told: Disclosure) -> bytes:
        """In place of Postfix's own, which no milter sees."""
        if told is Disclosure.NOTHING:
            return b""
        literal = f"IPv6:{self.client}" if ":" in (self.client or "") else self.client
        client = (
            f"from [{literal}] (unknown [{literal}])\r\n\t" if told >= Disclosure.CLIENT else ""
        )
        host = hostname if told >= Disclosure.HOST else "localhost"
        protocol = f"ESMTP{'S' * self.encrypted}{'A' * self.authenticated}"  # RFC 3848
        session = f" with {protocol}" if told >= Disclosure.PROTOCOL else ""
        return (
            f"Received: {client}by {host} (postfix-idmx){session} id {self.queue_id};\r\n"
            f"\t{formatdate(localtime=True)}\r\n"
        ).encode()

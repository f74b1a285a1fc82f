"""A test delivery. It is correct until one of its members is replaced."""

import hashlib
import secrets
import time
from dataclasses import dataclass, field, replace
from email.utils import formatdate

from idmx_milter.protocol import documents
from idmx_milter.protocol.body import Framing, new_boundary
from idmx_milter.protocol.digest import format_digest
from idmx_milter.protocol.signature import MESSAGES_PATH, TAG, Signer, sign_components

NOWHERE = "idmx-probe.invalid"  # RFC 6761 §6.4: never exists


def new_key() -> str:
    return f"probe-{secrets.token_hex(16)}"


def nobody(domain: str) -> str:
    """An address without a mailbox, so that even a faulty receiver troubles no one."""
    return f"idmx-probe-{secrets.token_hex(6)}@{domain}"


@dataclass(frozen=True)
class ProbeDelivery:
    signer: Signer
    content_type: str
    body: bytes
    key: str = field(default_factory=new_key)
    age: int = 0  # of the signature, in seconds
    algorithm: str = "ed25519"
    tag: str = TAG
    uncovered: str = ""  # a component to leave out of the signature
    signed_for: str = ""  # an authority other than the server's
    digest_of: bytes | None = None  # something other than the body
    unsigned: bool = False
    extras: bool = False  # add what a verifier must ignore

    @classmethod
    def of(
        cls,
        signer: Signer,
        *recipients: str,
        size: int = 0,
        envelope: dict[str, object] | None = None,
    ) -> "ProbeDelivery":
        """`envelope` adds or replaces members; `size` pads the body to that many bytes."""
        domain = signer.key_id.domain
        members = {"from": f"postmaster@{domain}", "to": recipients, **(envelope or {})}
        framing = Framing(new_boundary(), documents.encode(members))
        start = framing.head + _message(domain)
        lines, rest = divmod(max(0, size - len(start) - len(framing.tail)), 64)
        padding = b"x" * rest + (b"x" * 62 + b"\r\n") * lines
        return cls(signer, framing.content_type, start + padding + framing.tail)

    def as_others_write_it(self) -> "ProbeDelivery":
        """With a quoted boundary, a preamble, an epilogue and further part headers."""
        boundary = self.content_type.partition("=")[2]
        body = self.body.replace(b"Content-Type:", b"Content-Description: a part\r\ncontent-type:")
        return replace(
            self,
            content_type=f'multipart/mixed; boundary="{boundary}"',
            body=b"A preamble.\r\n" + body + b"An epilogue.\r\n",
        )

    def without_second_part(self) -> "ProbeDelivery":
        delimiter = self.body.partition(b"\r\n")[0]
        first_part = self.body.split(delimiter)[1]
        return replace(self, body=delimiter + first_part + delimiter + b"--\r\n")

    def request(self, authority: str) -> tuple[dict[str, str], bytes]:
        """The header fields, signed now, and the body."""
        digested = self.body if self.digest_of is None else self.digest_of
        fields = {
            "content-digest": format_digest(hashlib.sha256(digested).digest()),
            "content-type": self.content_type,
            "content-length": str(len(self.body)),
            "idempotency-key": self.key,
        }
        if self.unsigned:
            return fields, self.body
        parameters = (
            f'created={int(time.time()) - self.age};keyid="{self.signer.key_id}";'
            f'alg="{self.algorithm}";tag="{self.tag}"'
        )
        if self.extras:
            fields["content-digest"] += ", x-probe=:AAAA:"
            parameters += ';nonce="probe"'
        target = {"@method": "POST", "@authority": self.signed_for or authority}
        components = target | {"@path": MESSAGES_PATH} | fields
        components.pop(self.uncovered, None)
        fields |= sign_components(self.signer.key, components, parameters)
        if self.extras:
            fields["signature-input"] += ', proxy=("@method");tag="probe"'
            fields["signature"] += ", proxy=:AAAA:"
        return fields, self.body


def _message(domain: str) -> bytes:
    return (
        f"From: postmaster@{domain}\r\n"
        "To: undisclosed-recipients:;\r\n"
        "Subject: IDMX probe\r\n"
        f"Date: {formatdate()}\r\n"
        f"Message-ID: <{new_key()}@{domain}>\r\n"
        "Auto-Submitted: auto-generated\r\n"
        "\r\n"
        "A test by 'postfix-idmx probe'. It should arrive once, and needs no answer.\r\n"
    ).encode()

"""Messages that go into the lab, and those that come out."""

import email
import email.utils
import re
import secrets
from dataclasses import dataclass


def new_tag():
    """A word by which to find one message, or its bounce, again."""
    return f"tag{secrets.token_hex(6)}"


def compose(sender, tag, body=b"Hello.\r\n", headers=b""):
    usual = (
        f"From: {sender or 'postmaster@lab.test'}\r\n"
        "To: undisclosed-recipients:;\r\n"
        f"Subject: {tag}\r\n"
        f"Date: {email.utils.formatdate()}\r\n"
        f"Message-ID: <{tag}@lab.test>\r\n"
    )
    return usual.encode() + headers + b"\r\n" + body


@dataclass(frozen=True)
class Mail:
    """A file in a maildir; its lines end in LF."""

    raw: bytes

    @property
    def head(self):
        return self.raw.partition(b"\n\n")[0]

    @property
    def body(self):
        return self.raw.partition(b"\n\n")[2]

    def fields(self, name):
        """Unfolded values, from the top."""
        unfolded = re.sub(r"\n[ \t]+", " ", self.head.decode(errors="replace"))
        return re.findall(rf"(?im)^{re.escape(name)}: ?(.*)$", unfolded)

    @property
    def recipient(self):
        return self.fields("Delivered-To")[0]

    @property
    def by_idmx(self):
        return any("idmx=pass" in value for value in self.fields("Authentication-Results"))

    @property
    def report(self):
        """The per-recipient blocks of an RFC 3464 report; empty for other mail."""
        for part in email.message_from_bytes(self.raw).walk():
            if part.get_content_type().endswith("delivery-status"):
                blocks = part.get_payload()[1:]
                return [{k: " ".join(str(v).split()) for k, v in block.items()} for block in blocks]
        return []

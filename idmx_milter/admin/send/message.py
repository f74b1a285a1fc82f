"""The test message, and its way into Postfix."""

import secrets
import subprocess
from dataclasses import dataclass, field
from email.utils import formatdate

from idmx_milter.admin.trace.addresses import folded
from idmx_milter.outbound.message.tag import subject_for
from idmx_milter.postfix.settings.instance import Postfix, PostfixError, find_tool
from idmx_milter.protocol.mailbox import Mailbox
from idmx_milter.protocol.text import sanitize

_SENDMAIL_TIMEOUT = 30


@dataclass(frozen=True)
class TrialMessage:
    sender: Mailbox
    recipient: Mailbox
    tag: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def message_id(self) -> str:
        return f"<{self.tag}@{self.sender.domain}>"

    def submit(self, postfix: Postfix) -> None:
        """By sendmail(1), which needs no password on any server."""
        options = ["-C", str(postfix.config_dir), "-i", "-f", self.sender.written]
        try:
            done = subprocess.run(
                [find_tool("sendmail"), *options, "--", self.recipient.written],
                input=self._text().encode(),
                capture_output=True,
                timeout=_SENDMAIL_TIMEOUT,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise PostfixError(f"sendmail gave no answer in {_SENDMAIL_TIMEOUT} s") from None
        if done.returncode:
            said = sanitize(done.stderr.decode(errors="replace"), 500)
            raise PostfixError(f"Postfix did not take the message: {said}")

    def is_for(self, address: str) -> bool:
        return folded(address) == folded(str(self.recipient))

    def _text(self) -> str:
        return (
            f"From: <{self.sender.written}>\n"
            f"To: <{self.recipient.written}>\n"
            f"Subject: {subject_for(self.tag)}\n"
            f"Date: {formatdate(localtime=True)}\n"
            f"Message-ID: {self.message_id}\n"
            "Auto-Submitted: auto-generated\n"
            "\n"
            "This message was sent with 'postfix-idmx send', to test a mail server.\n"
            "It needs no answer.\n"
        )

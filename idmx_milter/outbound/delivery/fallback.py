"""Hands a message back to Postfix, through the private smtpd that forces SMTP."""

from collections.abc import Sequence

from idmx_milter.outbound.message.mail import Address, Mail
from idmx_milter.postfix import names
from idmx_milter.postfix.smtp_client import Reply, SmtpSession
from idmx_milter.postfix.snapshot import SnapshotWatcher


class Fallback:
    def __init__(self, watcher: SnapshotWatcher) -> None:
        self._watcher = watcher

    async def hand_over(self, mail: Mail, recipients: Sequence[Address]) -> list[Reply]:
        """Postfix's last word on each recipient. Raises SmtpError."""
        smtpd = self._watcher.snapshot.settings.queue_directory / "public" / names.FALLBACK_SMTPD
        # The HELO name stays with the message, and keeps a requeued copy on SMTP.
        session = await SmtpSession.open(smtpd, helo=names.FALLBACK_SMTPD)
        try:
            sender = f"MAIL FROM:<{mail.sender.written if mail.sender else ''}>"
            commands = [" ".join([sender, *mail.parameters])]
            commands += [f"RCPT TO:<{recipient.written}>" for recipient in recipients]
            opened, *replies = await session.pipeline(commands)
            if not opened.ok:
                replies = [opened] * len(recipients)
            if any(reply.ok for reply in replies):
                queued = await session.send_content(mail.content.size, mail.content.chunks())
                replies = [queued if reply.ok else reply for reply in replies]
            session.quit()
            return replies
        except BaseException:
            session.close()
            raise

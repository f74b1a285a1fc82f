"""Hands mail to Postfix with sendmail(1), once an smtpd has judged the recipients."""

import asyncio
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from idmx_milter.inbound.inject.injection import Arrival, Unavailable
from idmx_milter.inbound.inject.judge import Judge
from idmx_milter.inbound.inject.turns import LONGEST_TURN
from idmx_milter.postfix.border import marks, rule
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.names import is_our_milter
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.postfix.smtp.client import CONTENT_TIMEOUT, Reply
from idmx_milter.protocol.mailbox import Mailbox
from idmx_milter.protocol.trace import TraceStyle

_TAKEN = Reply(250, ("2.0.0 Ok: taken by sendmail",))
_RUNNERS = ThreadPoolExecutor(8, thread_name_prefix="sendmail")


def sendmail_problem(settings: Settings) -> str | None:
    """Why `inject = "sendmail"` is not safe with this Postfix, if it is not."""
    pickup = settings.seen_by(next((s for s in settings.services if s.command == "pickup"), None))
    if "no_milters" in pickup.items("receive_override_options"):
        return None
    cleanup = settings.seen_by(settings.service(pickup["cleanup_service_name"]))
    milters = [milter for milter in cleanup.items("non_smtpd_milters") if not is_our_milter(milter)]
    if not milters:
        return None
    return (
        f"non_smtpd_milters ({', '.join(milters)}) would take outside mail for our own,"
        ' and might sign it; set inbound.inject = "smtpd"'
    )


class SendmailInjector:
    relay = "sendmail"
    takes_inflow = False

    def __init__(self, judge: Judge, postfix: Postfix, settings: Settings, directory: Path) -> None:
        self.trace_style = TraceStyle(is_last_hop=True, myhostname=settings["myhostname"])
        self._judge = judge
        # With -G, Postfix neither completes nor rewrites the headers as it does for local mail.
        self._command = [settings["sendmail_path"], "-C", str(postfix.config_dir), "-G", "-i"]
        self._directory = directory
        self._marks = bool(settings[rule.RULE])
        self._problem = sendmail_problem(settings)

    async def inject(self, arrival: Arrival) -> list[Reply]:
        if self._problem:  # main.cf has changed since the start
            raise Unavailable(self._problem)
        answers = await self._judge.offer(arrival, with_content=False)
        if known := [answer.recipient for answer in answers if answer.reply.ok]:
            await arrival.turn.take(LONGEST_TURN)
            loop = asyncio.get_running_loop()
            await loop.run_in_executor(_RUNNERS, self._submit, arrival, known)
        return [_TAKEN if answer.reply.ok else answer.reply for answer in answers]

    async def check(self, arrival: Arrival) -> list[Reply]:
        return await self._judge.check(arrival)

    def _submit(self, arrival: Arrival, recipients: Sequence[Mailbox]) -> None:
        options = ["-B", "8BITMIME"] if arrival.eight_bit else []
        addresses = ["-f", str(arrival.sender or "<>"), "--", *map(str, recipients)]
        try:
            # From a pipe, sendmail would take our death for the end and deliver half a message.
            with tempfile.TemporaryFile(dir=self._directory) as message:
                if self._marks:  # as an smtpd would have
                    message.write(f"{marks.mark_for(str(arrival.sender or ''))}\r\n".encode())
                message.writelines(arrival.content.chunks())
                message.seek(0)
                done = subprocess.run(
                    [*self._command, *options, *(address.encode() for address in addresses)],
                    stdin=message,
                    capture_output=True,
                    timeout=CONTENT_TIMEOUT,
                    check=False,
                )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise Unavailable(f"sendmail: {error}") from None
        if done.returncode != 0:
            said = done.stderr.decode(errors="replace")
            raise Unavailable(f"sendmail failed with status {done.returncode}: {said}")

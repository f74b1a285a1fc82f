"""What Postfix's log says of the test message. Nothing else knows how an SMTP delivery ended."""

import contextlib
import re
import shutil
import subprocess
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from idmx_milter.admin.send.message import TrialMessage
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.values import Settings

_SYSLOG_FILES = ("/var/log/mail.log", "/var/log/maillog", "/var/log/mail/mail.log")
_JOURNAL_TIMEOUT = 5
_LINE = re.compile(r"\S+\[\d+\]: (\w+): (.*)")
_DELIVERY = re.compile(
    r"to=<(?P<to>.*?)>, (?:orig_to=<(?P<original>.*?)>, )?relay=(?P<relay>[^,]*), "
    r".*?status=(?P<status>\w+) \((?P<answer>.*)\)"
)
_QUEUED_AS = re.compile(r"status=sent .* queued as (\w+)")
_REFUSAL = re.compile(r"(milter-)?(reject|discard): ")


@dataclass(frozen=True)
class LoggedEnd:
    sent: bool
    over_idmx: bool
    text: str
    address: str = ""  # in lower case; an alias gives other ones than the message's


class LogTrail:
    """Make it before the message is submitted: it reads only what is logged from then on."""

    def __init__(self, message: TrialMessage, settings: Settings) -> None:
        self._message = message
        own_file = settings["maillog_file"]
        files = map(Path, [own_file] if own_file else _SYSLOG_FILES)
        # In a container, maillog_file is often /dev/stdout.
        self._offsets = {
            file: file.stat().st_size for file in files if file.is_file() and file.parts[1] != "dev"
        }
        self._journal = None if own_file else shutil.which("journalctl")
        self._since = int(time.time())
        self._texts: dict[str, list[str]] = {}  # by queue ID, the oldest first
        self._others: dict[str, list[str]] = {}
        self._passed_on_as: set[str] = set()

    def queue_ids(self) -> list[str]:
        """Those that the message has had, since each content filter gives it a new one."""
        return list(self._texts)

    def read(self) -> None:
        mark = f"message-id=<{self._message.tag}@"
        for line in [*self._from_files(), *self._from_journal()]:
            if found := _LINE.search(line):
                queue_id, text = found.groups()
                if queue_id in self._texts or text.startswith(mark):
                    texts = self._texts.setdefault(queue_id, [])
                    texts += [text] * (text not in texts)
                    if passed_on := _QUEUED_AS.search(text):
                        self._passed_on_as.add(passed_on[1])
                elif queue_id in self._passed_on_as or "message-id=" in text or self._end_in(text):
                    self._others.setdefault(queue_id, []).append(text)
        # A filter may have replaced the Message-ID. Another host's queue IDs are not in this log.
        for queue_id in self._passed_on_as & self._others.keys():
            self._texts.setdefault(queue_id, self._others.pop(queue_id))

    def members(self) -> set[str]:
        """The addresses that the recipient has become, in lower case."""
        found: set[str] = set()
        for texts in self._texts.values():
            for line in filter(None, map(_DELIVERY.match, texts)):
                if self._is_ours(line, found):
                    found.add(line["to"].lower())
        return found

    def ends(self) -> list[LoggedEnd]:
        """For each address, what became of its last copy. Ask once none is on the move."""
        members, queue_ids = self.members(), self.queue_ids()
        last: dict[str, LoggedEnd] = {}
        passed_on: list[LoggedEnd] = []
        for place, texts in enumerate(self._texts.values(), 1):
            for end in filter(None, (self._end_in(text, members) for text in texts)):
                if end.sent and set(re.findall(r"\w+", end.text)) & set(queue_ids[place:]):
                    passed_on.append(end)
                else:
                    last[end.address] = end
        return list(last.values()) or passed_on[-1:]

    def _is_ours(self, line: re.Match[str], members: Collection[str]) -> bool:
        addresses = (line["to"], line["original"] or "")
        return any(self._message.is_for(each) or each.lower() in members for each in addresses)

    def _end_in(self, text: str, members: Collection[str] = ()) -> LoggedEnd | None:
        if _REFUSAL.match(text):
            return LoggedEnd(False, False, text)
        line = _DELIVERY.match(text)
        if not line or line["status"] == "deferred":
            return None
        if not self._is_ours(line, members):
            return None  # a blind copy
        # discard(8), and a filter that drops the message, are logged as "sent" too.
        dropped = line["relay"] == "none" or "discarded" in line["answer"].lower()
        status = "discarded" if dropped and line["status"] == "sent" else line["status"]
        said = f"{status}, relay {line['relay']}: {line['answer']}"
        return LoggedEnd(
            status == "sent", f"[{names.LANES}/" in line["relay"], said, line["to"].lower()
        )

    def _from_files(self) -> Iterator[str]:
        for file, offset in self._offsets.items():
            with contextlib.suppress(OSError), file.open("rb") as log:
                start = log.seek(offset if offset <= file.stat().st_size else 0)  # or rotated
                whole_lines, newline, _ = log.read().rpartition(b"\n")
                self._offsets[file] = start + len(whole_lines + newline)
                yield from whole_lines.decode(errors="replace").split("\n")

    def _from_journal(self) -> list[str]:
        if not self._journal:
            return []
        command = [self._journal, "--quiet", f"--since=@{self._since}", "SYSLOG_FACILITY=2"]
        try:
            done = subprocess.run(
                command, capture_output=True, timeout=_JOURNAL_TIMEOUT, check=False
            )
        except subprocess.TimeoutExpired:
            return []
        return done.stdout.decode(errors="replace").split("\n")

"""What the operator asks for: an address or a Message-ID, or else an id without an @."""

import re
from dataclasses import dataclass

from idmx_milter.admin.trace.addresses import folded, spellings_of
from idmx_milter.admin.trace.events import Event
from idmx_milter.protocol.text import sanitize

_LONGEST = 998
_SHORTEST_ID = 6
_LABEL = re.compile(
    r"(?i)^(?:message-id\s*[:=]|mailto:|(?:orig_to|to|from|id|key)=(?=<|[^@]*$))\s*"
)
_IN_BRACKETS = re.compile(r'(?:"[^"]*"|[^<"])*<(.*)>[,;]?')


@dataclass(frozen=True)
class Query:
    text: str

    @classmethod
    def parse(cls, typed: str) -> "Query":
        """Takes it as it is copied from a mail program, the log or `mailq`."""
        text = _LABEL.sub("", typed.strip())
        if found := _IN_BRACKETS.fullmatch(text):
            text = found[1].strip()
        elif "@" not in text:
            text = text.rstrip("*!#:,")
        if not text.isprintable() or len(text) > _LONGEST:
            raise ValueError(f"'{sanitize(typed, 80)}' is too long, or has a control character")
        local, at, domain = text.rpartition("@")
        if not (local and domain if at else found or len(text) >= _SHORTEST_ID) or not text:
            raise ValueError(f"'{sanitize(typed, 80)}' is no address, queue ID or Message-ID")
        return cls(text)

    @property
    def words(self) -> set[str]:
        """Each line that `matches` holds one of these."""
        if "@" not in self.text:
            return {self.text}
        words = {f"<{each}>" for each in spellings_of(self.text)} | {f"message-id={self.text}"}
        return {word.encode().lower().decode() for word in words}

    def matches(self, event: Event) -> bool:
        if event.message_id:
            return self.text.lower() == _bare(event.message_id).lower()
        if "@" in self.text:
            addresses = (event.sender, event.recipient, event.alias)
            return folded(self.text) in map(folded, filter(None, addresses))
        # A short queue ID has no small letters; in a long one they count.
        ids = (event.queue_id, event.receipt, event.request_id)
        return any(self.text == each or self.text.upper() == each for each in ids) or (
            self.text.lower() in ids[1:]
        )


def _bare(message_id: str) -> str:
    """Without its brackets, and any comment after them."""
    return message_id[1:].partition(">")[0] if message_id.startswith("<") else message_id

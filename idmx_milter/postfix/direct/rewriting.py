"""The tables that may change an address of a message, unseen by any milter."""

from collections.abc import Sequence
from dataclasses import dataclass

from idmx_milter.postfix.direct.header_checks import cleanup_of
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.settings.syntax import Service
from idmx_milter.protocol.domain import is_within
from idmx_milter.protocol.mailbox import Mailbox

# A message's sender and recipients as they were written, which a table may tell apart.
Addressing = tuple[str, tuple[str, ...]]


@dataclass(frozen=True)
class RewritingTables:
    """Those of several services together, so that messages share two `postmap` runs at most."""

    postfix: PostfixSnapshot
    for_sender: list[str]
    for_recipients: list[str]
    masquerades: list[str]
    delimiters: list[str]
    origins: list[str]

    @classmethod
    def of(cls, postfix: PostfixSnapshot, services: Sequence[Service]) -> "RewritingTables":
        cleanups = [cleanup_of(postfix.settings, service) for service in services]

        def items(*names: str) -> list[str]:
            return list(dict.fromkeys(i for c in cleanups for n in names for i in c.items(n)))

        # smtpd caches the transport of an address, so what it tells us may predate an entry.
        routing = postfix.routing.items("transport_maps") + postfix.routing.items("relocated_maps")
        return cls(
            postfix,
            items("canonical_maps", "sender_canonical_maps"),
            items("canonical_maps", "recipient_canonical_maps", "virtual_alias_maps") + routing,
            [name.lower() for name in items("masquerade_domains")],
            [each for cleanup in cleanups for each in cleanup["recipient_delimiter"]],
            [cleanup.origin.lower() for cleanup in cleanups],
        )

    def __bool__(self) -> bool:
        return bool(self.for_sender or self.for_recipients or self.masquerades)

    def rewritten(self, messages: Sequence[Addressing]) -> dict[Addressing, set[str]]:
        """The recipients that a table may redirect; all, if it may change the sender. Blocks."""
        senders = {sender for sender, _ in messages if sender}
        changed = self._matching(self.for_sender, senders, local=True)
        if self.for_sender:
            changed.add("")  # a pattern table can rewrite the null sender too
        asked = {to for sender, listed in messages if sender not in changed for to in listed}
        redirected = self._matching(self.for_recipients, asked, local=False)
        return {
            (sender, listed): {to for to in listed if sender in changed or to in redirected}
            for sender, listed in messages
        }

    def _matching(self, tables: list[str], addresses: set[str], local: bool) -> set[str]:
        if not (tables or self.masquerades) or not addresses:
            return set()
        mailboxes = list(map(Mailbox.from_smtp, addresses))
        keys = {mailbox.written: self._keys(mailbox, local) for mailbox in mailboxes}
        found = self.postfix.lookup(tables, (key for listed in keys.values() for key in listed))
        return {
            mailbox.written
            for mailbox in mailboxes
            if found.keys() & keys[mailbox.written]
            or any(is_within(mailbox.domain, m) and mailbox.domain != m for m in self.masquerades)
        }

    def _keys(self, mailbox: Mailbox, local: bool) -> list[str]:
        """As virtual(5) and canonical(5) search: with and without extension, then the domain."""
        cuts = (mailbox.local.partition(delimiter)[0] for delimiter in self.delimiters)
        users, domain = [mailbox.local, *filter(None, cuts)], mailbox.domain
        keys = [mailbox.written, *(f"{user}@{domain}" for user in users), f"@{domain}"]
        return keys + users if local or domain in self.origins else keys

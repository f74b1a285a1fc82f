"""The tables that may change an address of a message, unseen by any milter."""

from collections.abc import Sequence
from dataclasses import dataclass

from idmx_milter.postfix.direct.header_checks import cleanup_of
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.settings.syntax import Service
from idmx_milter.protocol.domain import is_within
from idmx_milter.protocol.mailbox import Mailbox


@dataclass(frozen=True)
class RewritingTables:
    """Those of several services together, so that a message costs two `postmap` runs at most."""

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

    def rewritten(self, sender: Mailbox | None, recipients: Sequence[Mailbox]) -> set[Mailbox]:
        """The recipients that a table may redirect; all, if it may change the sender. Blocks."""
        # A pattern table can rewrite the null sender too.
        if self._matching(self.for_sender, [sender], local=True) if sender else self.for_sender:
            return set(recipients)
        return self._matching(self.for_recipients, recipients, local=False)

    def _matching(
        self, tables: list[str], mailboxes: Sequence[Mailbox], local: bool
    ) -> set[Mailbox]:
        keys = {mailbox: self._keys(mailbox, local) for mailbox in mailboxes}
        found = self.postfix.lookup(tables, (key for listed in keys.values() for key in listed))
        return {
            mailbox
            for mailbox, listed in keys.items()
            if found.keys() & listed
            or any(is_within(mailbox.domain, m) and mailbox.domain != m for m in self.masquerades)
        }

    def _keys(self, mailbox: Mailbox, local: bool) -> list[str]:
        """As virtual(5) and canonical(5) search: with and without extension, then the domain."""
        cuts = (mailbox.local.partition(delimiter)[0] for delimiter in self.delimiters)
        users, domain = [mailbox.local, *filter(None, cuts)], mailbox.domain
        keys = [mailbox.written, *(f"{user}@{domain}" for user in users), f"@{domain}"]
        return keys + users if local or domain in self.origins else keys

"""Makes a new request, from nothing that a lost ledger would take with it.

The boundary is a digest of the request's content and of what sets this message apart from an
identical one. So no content can contain it, and a key never meets other bytes. The key also
counts the results that deferred this very request: a lost ledger repeats the earlier keys, hears
their results again, and so arrives at the one that was in doubt.
"""

import hashlib
from collections.abc import Sequence

from idmx_milter.outbound.delivery.state import Delivery, Request
from idmx_milter.outbound.message.mail import Mail
from idmx_milter.protocol.body import Framing
from idmx_milter.protocol.envelope import Envelope
from idmx_milter.protocol.mailbox import Mailbox


def new_request(delivery: Delivery, mail: Mail, names: Sequence[str]) -> tuple[Request, bytes]:
    """Also returns its header block."""
    sender = mail.sender.mailbox if mail.sender else None
    envelope = Envelope(sender, tuple(map(Mailbox.parse, names))).encode()
    head, unique_id = mail.as_first_posted()
    mark = (unique_id or delivery.token).encode()
    boundary = "idmx-" + _digest(mark, envelope, head, mail.content.body_sha256)
    key = _digest(boundary.encode(), b"%d" % delivery.deferrals.get(boundary, 0))
    return Request(key, Framing(boundary, envelope), tuple(names)), head


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(b"%d:%s" % (len(p), p) for p in parts)).hexdigest()[:32]

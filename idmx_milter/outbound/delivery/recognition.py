"""Whether a stored delivery is that of the message which Postfix has brought. No I/O.

Taking one message for another loses mail, and failing to know one again can double it. So a
result that Postfix has already heard is repeated only to a message that is proven to be the same.
"""

import secrets
from collections.abc import Iterable

from idmx_milter.outbound.delivery.state import Delivery
from idmx_milter.outbound.message.identity import Handle, Identity
from idmx_milter.protocol.domain import Domain


def new_delivery(identity: Identity, sender: str, domain: Domain, queued: bool) -> Delivery:
    handle = identity.handles[0]
    arrived = handle.arrived or 0
    return Delivery(
        fingerprint=handle.fingerprint,
        domain=domain,
        sender=sender,
        # The milter cannot see Postfix's date. It knows only that the session began earlier.
        arrived=(arrived if queued else 0, arrived),
        token=secrets.token_hex(8),
        submission_id=identity.submission_id,
        labels=identity.labels,
    )


def is_same_message(
    delivery: Delivery, identity: Identity, handle: Handle, names: Iterable[str]
) -> bool:
    """`delivery` is stored under `handle`, and `names` are the recipients now brought."""
    if handle.arrived is not None:
        # Short queue IDs are reused, but never within one second.
        if not delivery.arrived[0] <= handle.arrived <= delivery.arrived[1]:
            return False
        # A copy that someone sends again has this history too, but was never seen at its end.
        if delivery.claimed_id not in identity.queue_ids:
            return False
    if handle.proven:
        return True
    if delivery.labels not in (None, identity.labels):
        return False
    if identity.submission_id and delivery.submission_id == identity.submission_id:
        return True
    if delivery.submission_id not in (None, identity.submission_id) and not handle.refiltered:
        return False
    return not any(delivery.recipients[n].finished for n in names if n in delivery.recipients)

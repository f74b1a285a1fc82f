"""What the operator's header checks may do to the fields that we rely on."""

import functools

from idmx_milter.postfix import names
from idmx_milter.postfix.snapshot import PostfixSnapshot


@functools.lru_cache(1)
def keeps_received(postfix: PostfixSnapshot) -> bool:
    """Whether Postfix's own Received field is sure to reach the transport."""
    settings = postfix.settings
    cleanups = (settings.seen_by(s) for s in settings.services if s.command == "cleanup")
    transport = settings.seen_by(settings.service(names.TRANSPORT))
    return not (transport["lmtp_header_checks"] or any(c["header_checks"] for c in cleanups))

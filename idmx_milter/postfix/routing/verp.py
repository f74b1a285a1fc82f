"""Undoes VERP. Postfix routes by the sender as submitted, but tells us only the expanded one."""

import re

from idmx_milter.protocol.mailbox import unquote

_LONGEST_LOCAL_PART = 64  # RFC 5321 §4.5.3.1.1
_ENDS_IN_DOMAIN = re.compile(r"=[^=]+\.(xn--[\w-]+|[^\W\d_]{2,})\Z")


def unexpanded(sender: str, recipient: str, delimiters: str) -> list[str]:
    """The senders that Postfix may have made this one from, the likeliest first.

    It makes `list@origin` into `list+user=domain@origin`, with any two of `delimiters`.
    """
    local, _, origin = sender.rpartition("@")
    user, _, domain = recipient.rpartition("@")
    local, user = unquote(local), unquote(user)
    cuts = [
        i for i, each in enumerate(local[: _LONGEST_LOCAL_PART + 1]) if i and each in delimiters
    ]
    endings = {f"{user}{each}{domain}".lower() for each in delimiters}
    found = [i for i in cuts if local[i + 1 :].lower() in endings]
    if not found and _ENDS_IN_DOMAIN.search(local):
        # It may name the recipient as it was before an alias, which we do not know. Without
        # the usual "=", it could not be told from an address like sales-de-hans.meier.
        found = [i for i in cuts if i + 1 < local.rindex("=")]
    return [f"{local[:i]}@{origin}" for i in reversed(found)]

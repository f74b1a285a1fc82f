"""Lets the milter list the queue and retry a message where few accounts may, as under ISPConfig."""

from collections.abc import Mapping

from idmx_milter.admin.accounts import SENDER
from idmx_milter.postfix.settings.syntax import appended

USER = "idmx_user"
_LISTS = ("authorized_flush_users", "authorized_mailq_users")


def parameters(main: Mapping[str, str]) -> dict[str, str]:
    """Our account comes last, so an operator's `!postfix-idmx` still decides."""
    limited = [name for name in _LISTS if main.get(name, "static:anyone") != "static:anyone"]
    return {USER: SENDER} | {n: appended(main[n], f"${USER}") for n in limited} if limited else {}

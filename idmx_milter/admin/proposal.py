"""A first configuration, from what Postfix already knows."""

from pathlib import Path

from idmx_milter.admin.config_edit import with_signing
from idmx_milter.config.load import default_key_file
from idmx_milter.config.model import Signing
from idmx_milter.postfix.settings import Settings
from idmx_milter.protocol.domain import Domain, typed_domain
from idmx_milter.protocol.key_record import KeyId
from idmx_milter.runtime.errors import OperatorError

_PRIVATE_SUFFIXES = ("localhost", "localdomain", "local")


def propose(text: str, path: Path, settings: Settings) -> str:
    """Adds a signing table for each domain that Postfix sends as or delivers to."""
    if not (domains := _own_domains(settings)):
        raise OperatorError(
            f"Postfix names no mail domain (myorigin is {settings.origin});"
            " run 'postfix-idmx key new DOMAIN', then setup again"
        )
    for domain in domains:
        text = with_signing(text, Signing(default_key_file(path, KeyId("s1", domain)), None))
    return text


def _own_domains(settings: Settings) -> list[Domain]:
    lists = ("mydestination", "virtual_alias_domains", "virtual_mailbox_domains")
    listed = [name for parameter in lists for name in settings.items(parameter)]
    domains = []
    for name in [settings.origin, *(name for name in listed if name != settings["myhostname"])]:
        try:
            domain = typed_domain(name)
        except ValueError:
            continue  # a table or a file
        labels = domain.split(".")
        if len(labels) > 1 and labels[0] != "localhost" and labels[-1] not in _PRIVATE_SUFFIXES:
            domains.append(domain)
    return list(dict.fromkeys(domains))

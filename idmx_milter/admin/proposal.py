"""A first configuration, from what Postfix already knows."""

from idmx_milter.admin.config_edit import with_signing
from idmx_milter.admin.domains import own_domains
from idmx_milter.config.load import default_key_file
from idmx_milter.config.model import WILDCARD, Config, Signing
from idmx_milter.postfix.routing import hosting
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.settings.syntax import table_type
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.key_id import KeyId
from idmx_milter.runtime.errors import OperatorError


def propose_signing(text: str, given: Config, snapshot: PostfixSnapshot) -> str:
    """Adds a key for each domain that Postfix sends as or hosts, or one for all that it hosts."""
    if not (domains := _signing_domains(given, snapshot)):
        raise OperatorError(
            f"Postfix names no mail domain (myorigin is {snapshot.settings.origin});"
            " run 'postfix-idmx key new DOMAIN', then setup again"
        )
    keys = [default_key_file(given.path, KeyId("s1", domain)) for domain in domains]
    return with_signing(text, [Signing(key, None) for key in keys])


def _signing_domains(given: Config, snapshot: PostfixSnapshot) -> list[Domain]:
    listing = own_domains(given, snapshot)
    origin = hosting.public_domains([snapshot.settings.origin])
    if any(table_type(table) != "static" for table in listing.unlistable):
        # Bounces are signed for myorigin, which Postfix need not host.
        return [*(set(origin) - hosting.hosted(snapshot, origin)), WILDCARD]
    return list(dict.fromkeys(origin + listing.domains))

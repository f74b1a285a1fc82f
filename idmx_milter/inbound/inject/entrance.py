"""The Postfix services by which the bridge enters, as master.cf has them."""

import json

from idmx_milter.inbound.inject import copies
from idmx_milter.inbound.inject.restrictions import POLICY, Lists, restriction_lists
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.syntax import Service, is_table
from idmx_milter.postfix.settings.values import Settings

_FILTERS = ("content_filter", "smtpd_proxy_filter", "smtpd_milter_maps")
_MAY_ASK = ("reject_plaintext_session", POLICY)


def entrance(settings: Settings, smtpd: str = names.INBOUND_SMTPD) -> Service | None:
    """The service whose socket the bridge connects to."""
    return settings.service(copies.screen_of(smtpd)) or settings.service(smtpd)


def entrance_problem(
    postfix: Postfix,
    settings: Settings,
    smtpd: str = names.INBOUND_SMTPD,
    lists: Lists | None = None,
) -> str | None:
    """Why that smtpd would not judge as port 25 does, if it would not. `lists` are its own."""
    services = postfix.services()
    if not (service := entrance(settings, smtpd)) or all(s.name != smtpd for s in services):
        return f"master.cf has no service {smtpd}"
    parameter = f"{service.command}_upstream_proxy_protocol"
    if settings.seen_by(service)[parameter] != "haproxy":
        return f"the service {service.name} in master.cf lacks -o {parameter}=haproxy"
    changes = copies.differences(smtpd, lists, services, settings, _written(postfix))
    if changed := next(changes, None):
        return f"port 25 differs from its copy {smtpd} in {changed}"
    return None


def _written(postfix: Postfix) -> dict[str, list[str]]:
    """The overrides that setup gave each service. None if Postfix was wired by hand."""
    try:
        return dict(json.loads((postfix.config_dir / "idmx-setup.json").read_text())["options"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def has_their_milters(smtpd: Settings) -> bool:
    return not all(map(names.is_our_milter, smtpd.items("smtpd_milters")))


def minds_tls(settings: Settings) -> bool:
    """Whether a rule or a filter could tell that a session is plain. A handshake takes 2 ms."""
    smtpd = settings.seen_by(settings.service(names.INBOUND_SMTPD))
    rules = [rule for listed in restriction_lists(smtpd).values() for rule in listed]
    return (
        smtpd["smtpd_tls_security_level"].lower() == "encrypt"
        or smtpd.enabled("smtpd_enforce_tls")
        or any(smtpd[name] for name in (*_FILTERS, "smtpd_restriction_classes"))
        or has_their_milters(smtpd)
        or any(is_table(rule.argument) or rule.name in _MAY_ASK for rule in rules)
    )

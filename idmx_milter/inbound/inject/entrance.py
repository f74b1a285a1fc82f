"""The Postfix services by which the bridge enters, as master.cf has them."""

from idmx_milter.postfix.border.rule import MARK
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.syntax import Service, is_table
from idmx_milter.postfix.settings.values import RESTRICTION_LISTS, Settings

_FILTERS = ("content_filter", "smtpd_proxy_filter", "smtpd_milter_maps")
_MAY_ASK = ("reject_plaintext_session", "check_policy_service")


def entrance(settings: Settings) -> Service | None:
    """The service whose socket the bridge connects to."""
    return settings.service(names.INBOUND_POSTSCREEN) or settings.service(names.INBOUND_SMTPD)


def entrance_problem(settings: Settings) -> str | None:
    """Why Postfix could not be told who the client is, if it could not."""
    if not (service := entrance(settings)):
        return f"master.cf has no service {names.INBOUND_SMTPD}"
    parameter = f"{service.command}_upstream_proxy_protocol"
    if settings.seen_by(service)[parameter] != "haproxy":
        return f"the service {service.name} in master.cf lacks -o {parameter}=haproxy"
    return None


def minds_tls(settings: Settings) -> bool:
    """Whether a rule or a filter could tell that a session is plain. A handshake takes 2 ms."""
    smtpd = settings.seen_by(settings.service(names.INBOUND_SMTPD))
    rules = [word for parameter in RESTRICTION_LISTS for word in smtpd.items(parameter)]
    return (
        smtpd["smtpd_tls_security_level"].lower() == "encrypt"
        or smtpd.enabled("smtpd_enforce_tls")
        or any(smtpd[name] for name in (*_FILTERS, "smtpd_restriction_classes"))
        or not all(map(names.is_our_milter, smtpd.items("smtpd_milters")))
        or any(is_table(word) or word.lower() in _MAY_ASK for word in rules if MARK not in word)
    )

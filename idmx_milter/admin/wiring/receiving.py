"""The master.cf entries that receiving needs."""

from collections.abc import Sequence

from idmx_milter.admin.wiring.port_25 import public_listeners, smtpd_of
from idmx_milter.inbound.inject.choice import LEAST_SIZE_LIMIT
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.syntax import Service
from idmx_milter.postfix.settings.values import Settings

_KEEPER = (
    f"{{ unix:{names.KEEPER_SOCKET}, protocol=6, default_action=accept,"
    " connect_timeout=2s, command_timeout=4s, content_timeout=10s }"
)
# A table, since an override of smtpd_milters could not follow later edits of main.cf.
# Without milters of the operator's it is empty.
KEEPER_PARAMETERS = {
    names.MILTER_MAPS_HOOK: "",
    "idmx_result_keeper": "${{$smtpd_milters} != {${idmx_milter?{$idmx_milter}}} ?"
    f" {{static:{{$smtpd_milters, {_KEEPER}}}}}}}",
}
_SMTPD_OPTIONS = {
    "inet_protocols": "all",  # the bridge may take both families where Postfix takes one
    "mynetworks": "",
    "smtpd_authorized_xclient_hosts": "",
    "smtpd_authorized_xforward_hosts": "",
    "local_header_rewrite_clients": "",
    "milter_macro_v": "$mail_name/$mail_version/IDMX",  # a sign that no SMTP client can forge
    names.MILTER_MAPS_HOOK: "$idmx_result_keeper",
    "smtpd_tls_wrappermode": "no",
    "smtpd_discard_ehlo_keywords": "",
    "smtpd_discard_ehlo_keyword_address_maps": "",
    # These would count the bridge's sessions, not the sender's connections.
    "smtpd_client_connection_count_limit": "0",
    "smtpd_client_connection_rate_limit": "0",
    "smtpd_client_new_tls_session_rate_limit": "0",
    # Each recipient needs a verdict, however many before it were refused.
    "smtpd_soft_error_limit": "1000000",
    "smtpd_hard_error_limit": "1000000",
    "smtpd_error_sleep_time": "0",
}
_POSTSCREEN_OPTIONS = {
    "postscreen_upstream_proxy_protocol": "haproxy",
    "inet_protocols": "all",
    "smtpd_service_name": names.INBOUND_SMTPD,
    "dnsblog_service_name": names.INBOUND_DNSBLOG,
    "postscreen_cache_map": "internal:idmx",  # the operator's file is locked by its postscreen
    # These test how the client speaks SMTP, and make it wait or come back.
    "postscreen_greet_banner": "",
    "postscreen_pipelining_enable": "no",
    "postscreen_non_smtp_command_enable": "no",
    "postscreen_bare_newline_enable": "no",
    "postscreen_allowlist_interfaces": "static:all",
    "postscreen_tls_security_level": "none",  # for those that it refuses; smtpd has its own
    "postscreen_client_connection_count_limit": "0",
    "postscreen_command_count_limit": "1000000",
}


def _port_25(settings: Settings) -> Service | None:
    return next(iter(public_listeners(settings)), None)


def public_smtpd(settings: Settings) -> Service | None:
    """The smtpd that takes mail from the internet, on port 25 or behind postscreen."""
    return smtpd_of(_port_25(settings), settings.services)


def inbound_services(services: Sequence[Service], settings: Settings) -> list[Service]:
    """Copies of what serves port 25, with its overrides, and so with its filters."""
    chosen = _port_25(settings)
    front = next((s for s in services if chosen and s.key == chosen.key), None)  # unexpanded
    public = _with_room(smtpd_of(front, services))
    logs_as = {"syslog_name": f"{settings['syslog_name']}/$service_name"}
    if not front or front.command == "smtpd":
        options = {"smtpd_upstream_proxy_protocol": "haproxy"} | _SMTPD_OPTIONS | logs_as
        return [_copy(public, names.INBOUND_SMTPD, "unix n - {} - - smtpd", options)]
    dnsblog = next((service for service in services if service.command == "dnsblog"), None)
    screening = _POSTSCREEN_OPTIONS | logs_as
    return [
        _copy(public, names.INBOUND_SMTPD, "pass - - {} - - smtpd", _SMTPD_OPTIONS | logs_as),
        _copy(front, names.INBOUND_POSTSCREEN, "unix n - {} - 1 postscreen", screening),
        # An address of a family that it lacks would end the dnsblog that port 25 relies on.
        _copy(dnsblog, names.INBOUND_DNSBLOG, "unix - - {} - 0 dnsblog", {"inet_protocols": "all"}),
    ]


def _with_room(smtpd: Service | None) -> Service | None:
    """Port 25 may keep a size limit of its own that is too low for IDMX."""
    if not smtpd or (limit := smtpd.options.get("message_size_limit")) is None:
        return smtpd
    if limit.isdecimal() and not 0 < int(limit) < LEAST_SIZE_LIMIT:
        return smtpd
    return smtpd.with_options({"message_size_limit": str(LEAST_SIZE_LIMIT)})


def _copy(original: Service | None, name: str, columns: str, options: dict[str, str]) -> Service:
    """`columns` has a place for the original's chroot."""
    service = Service.parse(f"{name} {columns.format(original.fields[4] if original else '-')}")
    return service.with_options((original.options if original else {}) | options)

"""The master.cf entries that receiving needs."""

from collections.abc import Sequence

from idmx_milter.config.model import Inbound
from idmx_milter.postfix import names
from idmx_milter.postfix.settings import port_of
from idmx_milter.postfix.syntax import Service

_LOOPBACK = ("127.", "[127.", "[::1]", "localhost:")
_SMTPD_OPTIONS = {
    "smtpd_upstream_proxy_protocol": "haproxy",
    "inet_protocols": "all",  # the bridge may take both families where Postfix takes one
    "mynetworks": "",
    "smtpd_authorized_xclient_hosts": "",
    "smtpd_authorized_xforward_hosts": "",
    "local_header_rewrite_clients": "",
    "milter_macro_v": "$mail_name/$mail_version/IDMX",  # a sign that no SMTP client can forge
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


def public_smtpd(services: Sequence[Service]) -> Service | None:
    """The smtpd that takes mail from the internet, on port 25 or behind postscreen."""
    servers = [service for service in services if service.command == "smtpd"]
    public = [server for server in servers if port_of(server) == 25 or server.fields[1] == "pass"]
    # An entry for local programs may stand beside it, with their filters switched off.
    return min(public, key=lambda server: server.name.startswith(_LOOPBACK), default=None)


def inbound_services(inbound: Inbound, services: Sequence[Service], log_name: str) -> list[Service]:
    """The smtpd inherits the overrides of the public smtpd, and so its filters."""
    public = public_smtpd(services)
    smtpd = Service.parse(
        f"{names.INBOUND_SMTPD} unix n - {public.fields[4] if public else '-'} - - smtpd"
    )
    inherited = public.options if public else {}
    return [
        smtpd.with_options(
            inherited | _SMTPD_OPTIONS | {"syslog_name": f"{log_name}/$service_name"}
        )
    ]

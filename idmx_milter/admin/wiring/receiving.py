"""The master.cf entries that receiving needs."""

from collections.abc import Sequence

from idmx_milter.config.model import Inbound
from idmx_milter.postfix import names
from idmx_milter.postfix.settings import port_of
from idmx_milter.postfix.syntax import Service

_LOOPBACK = ("127.", "[127.", "[::1]", "localhost:")
_SMTPD_OPTIONS = {
    "mynetworks": "",
    "smtpd_authorized_xclient_hosts": "static:all",
    "inet_protocols": "all",  # or XCLIENT refuses addresses of the other family
    "smtpd_tls_security_level": "none",
    "smtpd_tls_wrappermode": "no",
    "smtpd_delay_reject": "yes",  # before XCLIENT, the client is the bridge and not to be judged
    "smtpd_sasl_auth_enable": "no",
    "smtpd_upstream_proxy_protocol": "",
    "smtpd_discard_ehlo_keywords": "",
    "smtpd_discard_ehlo_keyword_address_maps": "",
    "local_header_rewrite_clients": "",
    # One connection serves many senders, so one sender's errors must not end or slow it.
    "smtpd_soft_error_limit": "1000000",
    "smtpd_hard_error_limit": "1000000",
    "smtpd_junk_command_limit": "1000000",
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

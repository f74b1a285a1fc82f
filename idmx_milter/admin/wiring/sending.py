"""The master.cf entries and transport settings that sending needs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from idmx_milter.postfix.routing.generic import checks_beside_generic
from idmx_milter.postfix.routing.sender_routes import applied_already, needing_clones
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.snapshot import RATE_DELAYS
from idmx_milter.postfix.settings.syntax import Service
from idmx_milter.postfix.settings.values import Settings

_TRANSPORT_PARAMETERS = {
    "idmx_destination_recipient_limit": "1000",
    "idmx_destination_concurrency_limit": "50",
    "idmx_initial_destination_concurrency": "50",
    # A restart of ours must not make Postfix suspend the transport for minutes.
    "idmx_destination_concurrency_failed_cohort_limit": "0",
    "idmx_destination_concurrency_negative_feedback": "0",
}

_TRANSPORT_OPTIONS = {
    "lmtp_line_length_limit": "0",  # folding breaks DKIM
    "lmtp_send_xforward_command": "yes",
    # The rest undoes what main.cf may say for a mailbox server.
    "lmtp_tls_security_level": "none",
    "lmtp_tls_wrappermode": "no",
    "lmtp_tls_policy_maps": "",
    "lmtp_sasl_auth_enable": "no",
    "lmtp_assume_final": "no",
    "lmtp_discard_lhlo_keywords": "",
    "lmtp_discard_lhlo_keyword_address_maps": "",
    "lmtp_reply_filter": "",
    "disable_mime_output_conversion": "yes",
}

# Postfix has judged this mail once. The smtpd only queues it again, for SMTP.
_FALLBACK_OPTIONS = {
    "content_filter": f"{names.FALLBACK_TRANSPORT}:$relayhost",
    "mail_name": names.FALLBACK_SMTPD,  # in Received, even with smtpd_hide_client_session
    "cleanup_service_name": names.FALLBACK_CLEANUP,
    "receive_override_options": "no_address_mappings,no_header_body_checks,no_milters",
    "mynetworks": "127.0.0.0/8,[::1]/128",
    "smtpd_relay_restrictions": "permit_mynetworks,reject",
    "smtpd_client_restrictions": "",
    "smtpd_helo_restrictions": "",
    "smtpd_sender_restrictions": "",
    "smtpd_recipient_restrictions": "",
    "smtpd_data_restrictions": f"check_policy_service,unix:{names.FALLBACK_POLICY_SOCKET}",
    "smtpd_policy_service_default_action": "DEFER",
    "smtpd_end_of_data_restrictions": "",
    "smtpd_reject_unlisted_sender": "no",
    "smtpd_reject_unlisted_recipient": "no",
    "smtpd_milters": "",
    "smtpd_milter_maps": "",
    "smtpd_proxy_filter": "",
    "smtpd_command_filter": "",
    "smtpd_upstream_proxy_protocol": "",
    "smtpd_tls_security_level": "none",
    "smtpd_tls_wrappermode": "no",
    "smtpd_sasl_auth_enable": "no",
    "smtpd_discard_ehlo_keywords": "",
    "smtpd_discard_ehlo_keyword_address_maps": "",
    "smtpd_client_event_limit_exceptions": "static:all",
    "smtpd_peername_lookup": "no",
    "smtpd_recipient_limit": "10000",
    "local_header_rewrite_clients": "",
    "remote_header_rewrite_domain": "",
    "message_size_limit": "0",
}

_FALLBACK_CLEANUP_OPTIONS = {
    "message_size_limit": "0",
    "hopcount_limit": "1000",  # the first cleanup has counted them
    "message_drop_headers": "",
}


def transport_parameters(main: Mapping[str, str], smtp_name: str) -> dict[str, str]:
    """Postfix itself paces our transport as it would pace its SMTP client."""
    delays = {}
    for delay in RATE_DELAYS:
        own, usual = f"{smtp_name}_{delay}", f"$default_{delay}"
        either = f"${{{own}?{{${own}}}:{{{usual}}}}}"
        delays[f"{names.TRANSPORT}_{delay}"] = either if can_refer_to(own) else main.get(own, usual)
    return _TRANSPORT_PARAMETERS | delays


def can_refer_to(parameter: str) -> bool:
    """A transport's name may have a hyphen, which after `$` stops the queue manager."""
    return bool(re.fullmatch(r"\w+", parameter))


def outbound_services(smtp: Service | None, settings: Settings) -> list[Service]:
    """`smtp` is the operator's SMTP client, whose overrides the new services inherit."""
    chroot, processes = (smtp.fields[4], smtp.fields[6]) if smtp else ("-", "-")
    inherited = smtp.options if smtp else {}
    steps = {
        f"lmtp_{name}": inherited.get(f"smtp_{name}", f"$smtp_{name}")
        for name in names.DELIVERY_STEPS
    }
    transport = Service.parse(f"{names.TRANSPORT} unix - - {chroot} - 200 lmtp")
    smtpd = Service.parse(f"{names.FALLBACK_SMTPD} unix n - {chroot} - - smtpd")
    cleanup = Service.parse(f"{names.FALLBACK_CLEANUP} unix n - {chroot} - 0 cleanup")
    client = Service.parse(f"{names.FALLBACK_TRANSPORT} unix - - {chroot} - {processes} smtp")
    logs_as = {"syslog_name": f"{settings['syslog_name']}/$service_name"}
    if settings["lmtp_requiretls_policy"] not in ("", "opportunistic"):  # it would bounce such mail
        steps["lmtp_requiretls_policy"] = "opportunistic"
    return [
        transport.with_options(logs_as | _TRANSPORT_OPTIONS | steps),
        smtpd.with_options(logs_as | _FALLBACK_OPTIONS),
        cleanup.with_options(_FALLBACK_CLEANUP_OPTIONS),
        client.with_options(inherited | {f"smtp_{name}": "" for name in names.DELIVERY_REWRITES}),
    ]


def sender_clones(services: Sequence[Service], settings: Settings) -> dict[str, Service]:
    """By the name of each SMTP client that mail may take when it falls back: its clone."""
    written = {service.key: service for service in services}
    emptied = {service: applied_already(service, settings) for service in needing_clones(settings)}
    if settings.smtp_service and (checks := checks_beside_generic(settings)):
        emptied[settings.smtp_service] = checks
    return {
        service.name: replace(
            written[service.key], fields=(names.clone_of(service.name), *service.fields[1:])
        ).with_options(dict.fromkeys(parameters, ""))
        for service, parameters in emptied.items()
    }

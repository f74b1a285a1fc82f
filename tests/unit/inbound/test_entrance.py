import pytest

from idmx_milter.inbound.inject.entrance import minds_tls
from idmx_milter.postfix.settings.syntax import Service
from idmx_milter.postfix.settings.values import Settings

PLAIN = {
    "smtpd_tls_security_level": "may",
    "smtpd_milters": "{ unix:idmx/milter, default_action=accept }",
    "smtpd_relay_restrictions": "permit_mynetworks, reject_unauth_destination",
}


def test_a_host_without_filters_or_tables_is_spared_the_handshake():
    assert not minds_tls(Settings(PLAIN, ()))


@pytest.mark.parametrize(
    "override",
    [
        "smtpd_tls_security_level=encrypt",
        "smtpd_client_restrictions=REJECT_PLAINTEXT_SESSION",
        "smtpd_recipient_restrictions=check_recipient_access,proxy:mysql:/etc/tls.cf",
        "smtpd_end_of_data_restrictions=check_policy_service,{unix:private/policy}",
        "smtpd_milters=inet:localhost:11332",
        "content_filter=amavis:",
    ],
)
def test_whatever_could_ask_about_tls_gets_it(override):
    smtpd = Service.parse(f"idmx-in unix n - y - - smtpd -o {override}")
    assert minds_tls(Settings(PLAIN, (smtpd,)))

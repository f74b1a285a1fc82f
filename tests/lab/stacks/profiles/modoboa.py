"""Modoboa with amavis and MariaDB, after modoboa/modoboa-installer at 00d79f5.

Stand-in: its policy daemon.
"""

from tests.lab.stacks import filters, stand_ins
from tests.lab.stacks.dovecot import run_dovecot
from tests.lab.stacks.files import postscreen_services, standard_services
from tests.lab.stacks.sql import write_sql_tables
from tests.lab.stacks.stack import Stack

# Without a compatibility_level, "-" in master.cf means chroot.
_MAIN = """
myhostname = <host>
myorigin = $myhostname
mydestination = $myhostname
mynetworks = 127.0.0.0/8 [::1]/128
append_dot_mydomain = no
alias_maps = hash:<etc>/aliases
recipient_delimiter = +
message_size_limit = 11534336
mailbox_size_limit = 0
proxy_read_maps = proxy:unix:passwd.byname proxy:mysql:<etc>/sql/domains.cf
    proxy:mysql:<etc>/sql/aliases.cf proxy:mysql:<etc>/sql/unused.cf
virtual_mailbox_domains = proxy:mysql:<etc>/sql/domains.cf
virtual_alias_domains = proxy:mysql:<etc>/sql/unused.cf
virtual_alias_maps = proxy:mysql:<etc>/sql/aliases.cf
virtual_transport = lmtp:unix:private/dovecot-lmtp
relay_domains = proxy:mysql:<etc>/sql/unused.cf
transport_maps = proxy:mysql:<etc>/sql/unused.cf
address_verify_map = proxy:btree:$data_directory/verify_cache
proxy_write_maps = $address_verify_map
unverified_recipient_reject_code = 550
smtp_tls_security_level = may
smtpd_tls_security_level = may
smtpd_tls_received_header = yes
smtpd_sasl_auth_enable = yes
smtpd_sasl_authenticated_header = yes
smtpd_sasl_type = dovecot
smtpd_sasl_path = private/auth
smtpd_sender_login_maps = proxy:mysql:<etc>/sql/aliases.cf
smtpd_helo_required = yes
strict_rfc821_envelopes = yes
smtpd_milters = inet:<lo>:8891
non_smtpd_milters = inet:<lo>:8891
milter_default_action = accept
milter_content_timeout = 30s
smtpd_recipient_restrictions = check_policy_service inet:<lo>:9999
    permit_mynetworks permit_sasl_authenticated
    check_recipient_access proxy:mysql:<etc>/sql/unused.cf
    reject_unverified_recipient reject_unauth_destination
    reject_non_fqdn_sender reject_non_fqdn_recipient reject_non_fqdn_helo_hostname
smtpd_data_restrictions = reject_unauth_pipelining
smtpd_forbid_unauth_pipelining = yes
postscreen_access_list = permit_mynetworks cidr:<etc>/postscreen_access
postscreen_blacklist_action = enforce
postscreen_dnsbl_sites = <blocklist>=127.0.0.[2..11]*3
postscreen_dnsbl_threshold = 3
postscreen_dnsbl_action = enforce
postscreen_greet_action = enforce
postscreen_pipelining_enable = yes
postscreen_non_smtp_command_enable = yes
postscreen_non_smtp_command_action = enforce
postscreen_bare_newline_enable = yes
postscreen_bare_newline_action = enforce
"""

_SERVICES = """
submission inet n - - - - smtpd
  -o syslog_name=postfix/submission
  -o smtpd_tls_security_level=encrypt
  -o smtpd_client_restrictions=permit_sasl_authenticated,reject
  -o smtpd_helo_restrictions=
  -o smtpd_sender_restrictions=reject_sender_login_mismatch
  -o smtpd_reject_unlisted_recipient=no
  -o milter_macro_daemon_name=ORIGINATING
  -o cleanup_service_name=ascleanup
  -o smtpd_proxy_filter=inet:[<lo>]:10026
ascleanup unix n - - - 0 cleanup
  -o header_checks=pcre:<etc>/anonymize_headers
<lo>:10025 inet n - n - - smtpd
  -o content_filter=
  -o receive_override_options=no_header_body_checks,no_unknown_recipient_checks
  -o smtpd_authorized_xforward_hosts=127.0.0.0/8
  -o mynetworks=127.0.0.0/8
  -o local_header_rewrite_clients=permit_mynetworks,permit_sasl_authenticated
  -o smtpd_delay_reject=no
  -o smtpd_restriction_classes=
  -o smtpd_client_restrictions=permit_mynetworks,reject
  -o smtpd_helo_restrictions=
  -o smtpd_sender_restrictions=
  -o smtpd_recipient_restrictions=permit_mynetworks,reject
  -o smtpd_data_restrictions=reject_unauth_pipelining
  -o smtpd_end_of_data_restrictions=
"""

_ANONYMIZE_HEADERS = r"""
/^Received:.*Authenticated sender:.*\(Postfix\) with (.*)/ REPLACE Received: by localhost with $1
/^X-(Originating-IP|Forward|Enigmail)/ IGNORE
"""

_QUERIES = {
    "domains": "SELECT name FROM domain WHERE name = '%s'",
    "aliases": "SELECT goto FROM alias WHERE address = '%s'",
    "unused": "SELECT name FROM domain WHERE name = '%s' AND FALSE",
}


class Modoboa(Stack):
    MAIN = _MAIN
    MASTER = (
        postscreen_services(
            "-", "smtpd_proxy_filter=inet:[<lo>]:10024", "smtpd_proxy_options=speed_adjust"
        )
        + standard_services("-")
        + _SERVICES
    )
    hides_client = False  # in front of a proxy filter, the submission cleanup sees no mail
    greylists = True  # postscreen's deep tests send each new client away once
    spam = "discarded"

    def write_tables(self):
        self.files.local_aliases()
        self.files.table("anonymize_headers", _ANONYMIZE_HEADERS)
        self.files.table("postscreen_access", "192.0.2.0/24 permit\n")
        aliases = self.destinations().items()
        tables = {"domain(name)": zip(self.domains), "alias(address, goto)": aliases}
        write_sql_tables(self, tables, _QUERIES)

    def run_programs(self):
        filters.run_amavis(self, verifies=True)
        run_dovecot(self)
        filters.run_opendkim(self, "SubDomains yes")
        self.programs.stand_in(stand_ins.policy_service, 9999)

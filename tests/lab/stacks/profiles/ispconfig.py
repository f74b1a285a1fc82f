"""ISPConfig 3 with rspamd, after its Debian templates as atriohq/hmara has them at 042d7a0.

Stand-in: Dovecot's quota service. Left out: Mailman 2, and greylisting, which is off by default.
"""

import re

from tests.lab.stacks import filters, stand_ins
from tests.lab.stacks.dovecot import run_dovecot
from tests.lab.stacks.files import standard_services
from tests.lab.stacks.sql import write_sql_tables
from tests.lab.stacks.stack import Stack

_MAIN = """
compatibility_level = 3.6
myhostname = <host>
mydestination = <host>, localhost, localhost.localdomain
mynetworks = 127.0.0.0/8 [::1]/128
alias_maps = hash:<etc>/aliases
recipient_delimiter = +
owner_request_special = no
message_size_limit = 0
mailbox_size_limit = 0
authorized_mailq_users = nagios, icinga
authorized_flush_users =
proxy_read_maps = $virtual_mailbox_domains $virtual_mailbox_maps $virtual_alias_maps $relay_domains
    $transport_maps $local_recipient_maps $smtpd_sender_login_maps $smtpd_client_restrictions
virtual_mailbox_domains = proxy:mysql:<etc>/sql/domains.cf
virtual_mailbox_maps = proxy:mysql:<etc>/sql/mailboxes.cf
virtual_alias_domains = proxy:mysql:<etc>/sql/unused.cf
virtual_alias_maps = proxy:mysql:<etc>/sql/aliases.cf
virtual_transport = lmtp:unix:private/dovecot-lmtp
relay_domains = proxy:mysql:<etc>/sql/unused.cf
relay_recipient_maps = proxy:mysql:<etc>/sql/unused.cf
transport_maps = proxy:mysql:<etc>/sql/unused.cf
sender_bcc_maps = proxy:mysql:<etc>/sql/unused.cf
sender_dependent_relayhost_maps = proxy:mysql:<etc>/sql/unused.cf
smtp_sender_dependent_authentication = yes
smtp_sasl_auth_enable = yes
smtp_sasl_password_maps = proxy:mysql:<etc>/sql/unused.cf
smtp_tls_security_level = may
header_checks = regexp:<etc>/no_checks
mime_header_checks = regexp:<etc>/no_checks
nested_header_checks = regexp:<etc>/no_checks
body_checks = regexp:<etc>/no_checks
smtpd_milters = inet:<lo>:11332
non_smtpd_milters = inet:<lo>:11332
milter_default_action = accept
smtpd_tls_security_level = may
smtpd_sasl_auth_enable = yes
smtpd_sasl_authenticated_header = yes
smtpd_sasl_type = dovecot
smtpd_sasl_path = private/auth
smtpd_sender_login_maps = proxy:mysql:<etc>/sql/mailboxes.cf
smtpd_client_message_rate_limit = 100
smtpd_helo_required = yes
smtpd_client_restrictions = check_client_access proxy:mysql:<etc>/sql/unused.cf,
    permit_inet_interfaces, permit_mynetworks, permit_sasl_authenticated,
    reject_rbl_client <blocklist>, reject_unauth_pipelining, permit
smtpd_helo_restrictions = permit_mynetworks, permit_sasl_authenticated,
    reject_invalid_helo_hostname, reject_non_fqdn_helo_hostname, reject_unknown_helo_hostname,
    permit
smtpd_sender_restrictions = check_sender_access proxy:mysql:<etc>/sql/unused.cf,
    permit_mynetworks, permit_sasl_authenticated, reject_non_fqdn_sender, reject_unlisted_sender
smtpd_recipient_restrictions = permit_mynetworks, reject_unknown_recipient_domain,
    reject_unlisted_recipient, permit_sasl_authenticated, reject_non_fqdn_recipient,
    reject_unauth_destination, check_recipient_access proxy:mysql:<etc>/sql/unused.cf,
    check_policy_service inet:<lo>:12340
smtpd_data_restrictions = permit_mynetworks, reject_unauth_pipelining,
    reject_multi_recipient_bounce, permit
"""

_SERVICES = """
smtp inet n - y - - smtpd
submission inet n - y - - smtpd
  -o syslog_name=postfix/submission
  -o smtpd_tls_security_level=encrypt
  -o smtpd_client_restrictions=permit_sasl_authenticated,reject
"""

_QUERIES = {
    "domains": "SELECT name FROM domain WHERE name = '%s'",
    "mailboxes": "SELECT address FROM mailbox WHERE address = '%s'",
    "aliases": "SELECT goto FROM alias WHERE address = '%s'",
    "unused": "SELECT name FROM domain WHERE name = '%s' AND FALSE",
}


class IspConfig(Stack):
    MAIN = _MAIN
    MASTER = _SERVICES + standard_services("y")
    hides_client = False
    spam = "refused"

    def write_tables(self):
        self.files.local_aliases()
        self.files.table("no_checks")
        tables = {
            "domain(name)": zip(self.domains),
            "mailbox(address)": zip(self.mailboxes),
            "alias(address, goto)": self.destinations().items(),
        }
        write_sql_tables(self, tables, _QUERIES)

    def run_programs(self):
        filters.run_rspamd(self, 11332, "")
        run_dovecot(self)
        self.programs.stand_in(stand_ins.policy_service, 12340)

    def rewrite_files(self):
        """An update sets each parameter of the template again, and leaves the rest."""
        self.postconf("-e", *re.sub(r"\n +", " ", self.files.fill(_MAIN)).splitlines())

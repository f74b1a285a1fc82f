"""Mail-in-a-Box, after mail-in-a-box/mailinabox at b162b96d.

Stand-in: Dovecot's quota service. Left out: spampd, which sits between Postfix and Dovecot.
"""

import contextlib
import re
import sqlite3

from tests.lab.stacks import filters, stand_ins
from tests.lab.stacks.dovecot import run_dovecot
from tests.lab.stacks.files import standard_services
from tests.lab.stacks.stack import Stack

# What the distribution's package wrote, and the installer leaves alone.
_DISTRIBUTION = """
compatibility_level = 3.6
mynetworks = 127.0.0.0/8 [::ffff:127.0.0.0]/104 [::1]/128
alias_maps = hash:<etc>/aliases
recipient_delimiter = +
"""

_INSTALLER = """
myhostname = <host>
mydestination = localhost
message_size_limit = 134217728
smtputf8_enable = no
delay_warning_time = 3h
maximal_queue_lifetime = 2d
bounce_queue_lifetime = 1d
virtual_mailbox_domains = sqlite:<etc>/domains.cf
virtual_mailbox_maps = sqlite:<etc>/mailboxes.cf
virtual_alias_maps = sqlite:<etc>/aliases.cf
local_recipient_maps = $virtual_mailbox_maps
virtual_transport = lmtp:[<lo>]:2525
smtp_tls_security_level = dane
smtp_dns_support_level = dnssec
smtpd_tls_security_level = may
smtpd_tls_auth_only = yes
smtpd_tls_received_header = yes
smtpd_sasl_type = dovecot
smtpd_sasl_path = private/auth
smtpd_sasl_auth_enable = no
smtpd_sender_login_maps = sqlite:<etc>/aliases.cf
smtpd_forbid_bare_newline = normalize
smtpd_milters = inet:<lo>:8891 inet:<lo>:8893
non_smtpd_milters = $smtpd_milters
milter_default_action = accept
smtpd_relay_restrictions = permit_sasl_authenticated, permit_mynetworks, reject_unauth_destination
smtpd_sender_restrictions = reject_non_fqdn_sender, reject_unknown_sender_domain,
    reject_authenticated_sender_login_mismatch,
    reject_rhsbl_sender domains.<blocklist>=127.0.1.[2..99]
smtpd_recipient_restrictions = permit_sasl_authenticated, permit_mynetworks,
    reject_rbl_client <blocklist>=127.0.0.[2..11], reject_unlisted_recipient,
    check_policy_service inet:<lo>:10023, check_policy_service inet:<lo>:12340
"""

_FOR_USERS = """\
  -o syslog_name=postfix/submission
  -o smtpd_sasl_auth_enable=yes
  -o smtpd_milters=inet:<lo>:8891
  -o cleanup_service_name=authclean
"""

_INSTALLER_SERVICES = f"""
smtps inet n - - - - smtpd
  -o smtpd_tls_wrappermode=yes
{_FOR_USERS}\
submission inet n - - - - smtpd
  -o smtpd_tls_security_level=encrypt
{_FOR_USERS}\
authclean unix n - - - 0 cleanup
  -o header_checks=pcre:<etc>/outgoing_headers
  -o nested_header_checks=
"""

_OUTGOING_HEADERS = r"""
/^Received:[^\n]*(.*)/ REPLACE Received: from authenticated-user (<host> [<address>])$1
/^(User-Agent|X-Mailer|X-Originating-IP|X-Enigmail|X-Pgp-Agent):/ IGNORE
/^(MIME-Version:\s*[\d.]+)\s./ REPLACE $1
"""

_QUERIES = {
    "domains": "SELECT 1 FROM aliases WHERE source LIKE '%%@%s' LIMIT 1",
    "mailboxes": "SELECT 1 FROM users WHERE email = '%s'",
    "aliases": "SELECT destination FROM aliases WHERE source = '%s'",
}


class MailInABox(Stack):
    MAIN = _DISTRIBUTION + _INSTALLER
    MASTER = "smtp inet n - y - - smtpd\n" + standard_services("y") + _INSTALLER_SERVICES
    strips = ("User-Agent", "X-Mailer", "X-Originating-IP")
    greylists = True

    def write_tables(self):
        self.files.local_aliases()
        self.files.table("outgoing_headers", _OUTGOING_HEADERS)
        path = self.directory / "users.sqlite"
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            for table in ("users (email)", "aliases (source, destination)"):
                database.execute(f"CREATE TABLE IF NOT EXISTS {table}")
                database.execute(f"DELETE FROM {table.split()[0]}")
            database.executemany("INSERT INTO users VALUES (?)", zip(self.mailboxes))
            rows = {f"abuse@{domain}": self.user for domain in self.domains} | self.destinations()
            database.executemany("INSERT INTO aliases VALUES (?, ?)", rows.items())
        for name, query in _QUERIES.items():
            self.files.table(f"{name}.cf", f"dbpath = {path}\nquery = {query}\n")

    def run_programs(self):
        run_dovecot(self)
        filters.run_opendkim(self, "AlwaysAddARHeader yes")
        filters.run_opendmarc(self)
        filters.run_postgrey(self)
        self.programs.stand_in(stand_ins.policy_service, 12340)

    def rewrite_files(self):
        """The installer sets its own parameters and services again. It has no hook."""
        self.postconf("-e", *re.sub(r"\n +", " ", self.files.fill(_INSTALLER)).splitlines())
        self.postconf("-X", "smtpd_data_restrictions", "smtpd_discard_ehlo_keywords")
        self.postconf("-MX", "smtps/inet", "submission/inet", "authclean/unix")
        with self.files.master_cf.open("a") as master_cf:
            master_cf.write(self.files.fill(_INSTALLER_SERVICES))

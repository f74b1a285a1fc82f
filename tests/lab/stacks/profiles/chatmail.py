"""A chatmail relay, after chatmail/relay at 48ad92bf.

Stand-in: filtermail, as both proxy filters and as the transport. The real one also refuses mail
that is not encrypted, and incoming mail without DKIM.
"""

import smtplib
import ssl

import dns.resolver

from tests.lab.stacks import filters, stand_ins
from tests.lab.stacks.dovecot import run_dovecot
from tests.lab.stacks.files import standard_services
from tests.lab.stacks.stack import Stack

_MAIN = """
compatibility_level = 3.6
myhostname = <domain>
myorigin = <domain>
mydestination = <domain>
mynetworks = 127.0.0.0/8 [::ffff:127.0.0.0]/104 [::1]/128
alias_maps = hash:<etc>/aliases
recipient_delimiter = +
message_size_limit = 31457280
mailbox_size_limit = 0
maximal_queue_lifetime = 2d
disable_mime_input_processing = yes
local_recipient_maps =
local_transport = lmtp:unix:private/dovecot-lmtp
lmtp_header_checks = regexp:<etc>/delivery_headers
default_transport = lmtp-filtermail:inet:[<lo>]:10083
lmtp-filtermail_initial_destination_concurrency = 10000
lmtp-filtermail_destination_concurrency_limit = 10000
smtp_tls_security_level = verify
smtp_tls_servername = hostname
smtp_tls_protocols = >=TLSv1.2
smtp_tls_policy_maps = regexp:<etc>/tls_policy
smtpd_tls_security_level = may
smtpd_peername_lookup = no
smtpd_sender_login_maps = regexp:<etc>/logins
smtpd_relay_restrictions = reject
mua_client_restrictions = permit_sasl_authenticated, reject
mua_helo_restrictions = permit_mynetworks, reject_invalid_helo_hostname,
    reject_non_fqdn_helo_hostname, permit
mua_sender_restrictions = reject_sender_login_mismatch, permit_sasl_authenticated, reject
non_smtpd_milters = inet:<lo>:8891
internal_mail_filter_classes = bounce
milter_macro_daemon_name = ORIGINATING
"""

_FOR_USERS = """\
  -o syslog_name=postfix/$service_name
  -o smtpd_tls_security_level=encrypt
  -o smtpd_tls_mandatory_protocols=>=TLSv1.3
  -o smtpd_sasl_auth_enable=yes
  -o smtpd_sasl_type=dovecot
  -o smtpd_sasl_path=private/auth
  -o smtpd_reject_unlisted_recipient=no
  -o smtpd_client_restrictions=$mua_client_restrictions
  -o smtpd_helo_restrictions=$mua_helo_restrictions
  -o smtpd_sender_restrictions=$mua_sender_restrictions
  -o smtpd_relay_restrictions=permit_sasl_authenticated,reject
  -o smtpd_recipient_restrictions=
  -o smtpd_proxy_filter=<lo>:10080
"""

_SERVICES = f"""
smtp inet n - y - - smtpd
  -o smtpd_tls_security_level=encrypt
  -o smtpd_relay_restrictions=reject_unauth_destination
  -o smtpd_proxy_filter=<lo>:10081
submission inet n - y - 1000 smtpd
{_FOR_USERS}\
smtps inet n - y - 1000 smtpd
  -o smtpd_tls_wrappermode=yes
{_FOR_USERS}\
<lo>:10025 inet n - n - 100 smtpd
  -o syslog_name=postfix/reinject
  -o smtpd_relay_restrictions=permit_mynetworks,reject
  -o smtpd_milters=inet:<lo>:8891
  -o cleanup_service_name=authclean
<lo>:10026 inet n - n - 100 smtpd
  -o syslog_name=postfix/reinject_incoming
  -o smtpd_relay_restrictions=reject_unauth_destination
authclean unix n - - - 0 cleanup
  -o header_checks=regexp:<etc>/outgoing_headers
lmtp-filtermail unix - - y - 500 lmtp
  -o syslog_name=postfix/lmtp-filtermail
  -o lmtp_header_checks=
  -o lmtp_tls_security_level=none
"""

_TABLES = {
    "outgoing_headers": """
        /^(Received|User-Agent|X-Mailer|X-Originating-IP):/ IGNORE
        /^Subject:/ REPLACE Subject: [...]
    """,
    "delivery_headers": "/^(Received|DKIM-Signature|Authentication-Results):/ IGNORE\n",
    "tls_policy": r"/^(_|\[.*\]$)/ encrypt",
    "logins": "/(.+)/ $1\n",
}


class Chatmail(Stack):
    MAIN = _MAIN
    MASTER = _SERVICES + standard_services("y", without=["local", "virtual"])
    strips = ("User-Agent", "X-Mailer", "X-Originating-IP")
    has_aliases = False
    has_blocklist = False
    knows_users = False

    def write_tables(self):
        self.files.local_aliases()
        for name, text in _TABLES.items():
            self.files.table(name, text)

    def run_programs(self):
        run_dovecot(self)
        filters.run_opendkim(self, "MTA ORIGINATING")
        self.programs.stand_in(stand_ins.relay, 10080, lambda _: self._connect_back(10025))
        self.programs.stand_in(stand_ins.relay, 10081, lambda _: self._connect_back(10026))
        self.programs.stand_in(stand_ins.relay, 10083, self._connect_to_mx, True)

    def _connect_back(self, port):
        return smtplib.SMTP(self.loopback, port, "localhost", 120)

    def _connect_to_mx(self, recipient):
        try:
            [mx, *_] = dns.resolver.Resolver().resolve(recipient.rpartition("@")[2], "MX")
        except (dns.resolver.NXDOMAIN, dns.resolver.NoAnswer) as error:
            raise smtplib.SMTPResponseException(550, b"5.1.2 No such domain") from error
        name = mx.exchange.to_text(omit_final_dot=True)
        client = smtplib.SMTP(name, 25, self.domain, 120, (self.address, 0))
        client.starttls(context=ssl.create_default_context(cafile=self.lab.ca.certificate))
        return client

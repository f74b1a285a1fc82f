"""docker-mailserver, after docker-mailserver/docker-mailserver at c9b015ddc.

Its defaults (amavis without SpamAssassin, OpenDKIM, OpenDMARC), and ENABLE_DNSBL=1.
Stand-in: policyd-spf.
"""

import os
import shutil

from tests.lab.namespace import run
from tests.lab.stacks import filters, stand_ins
from tests.lab.stacks.dovecot import run_dovecot
from tests.lab.stacks.files import postscreen_services, standard_services
from tests.lab.stacks.stack import Stack

_MAIN = """
compatibility_level = 3.6
myhostname = <host>
mydomain = <domain>
mydestination = $myhostname, localhost.$mydomain, localhost
mynetworks =
alias_maps = hash:<etc>/aliases
recipient_delimiter = +
smtputf8_enable = no
message_size_limit = 10240000
mailbox_size_limit = 0
virtual_mailbox_limit = 0
virtual_mailbox_domains = <etc>/vhost
virtual_mailbox_maps = texthash:<etc>/vmailbox
virtual_alias_maps = texthash:<etc>/virtual
virtual_transport = lmtp:unix:<queue>/private/dovecot-lmtp
content_filter = smtp-amavis:[<lo>]:10024
header_checks = pcre:<etc>/header_checks
smtp_header_checks = pcre:<etc>/sender_headers
smtp_tls_security_level = may
smtpd_tls_security_level = may
smtpd_sasl_type = dovecot
smtpd_sasl_path = <queue>/private/auth
smtpd_helo_required = yes
smtpd_forbid_bare_newline = yes
smtpd_discard_ehlo_keywords = silent-discard, dsn
dkim_milter = inet:<lo>:8891
dmarc_milter = inet:<lo>:8893
smtpd_milters = $dkim_milter $dmarc_milter
non_smtpd_milters = $dkim_milter
milter_default_action = accept
smtpd_client_restrictions = permit_mynetworks, permit_sasl_authenticated, reject_unauth_destination
smtpd_helo_restrictions = permit_mynetworks, reject_invalid_helo_hostname, permit
dms_smtpd_sender_restrictions = permit_sasl_authenticated, permit_mynetworks,
    reject_unknown_sender_domain
smtpd_sender_restrictions = $dms_smtpd_sender_restrictions
mua_sender_restrictions = $dms_smtpd_sender_restrictions
smtpd_relay_restrictions = permit_mynetworks permit_sasl_authenticated defer_unauth_destination
smtpd_recipient_restrictions = permit_sasl_authenticated, permit_mynetworks,
    reject_unauth_destination, check_policy_service inet:<lo>:10031,
    reject_invalid_helo_hostname, reject_non_fqdn_helo_hostname, reject_unknown_recipient_domain
smtpd_data_restrictions = permit_mynetworks, permit_sasl_authenticated, reject_unauth_pipelining
postscreen_greet_action = enforce
postscreen_dnsbl_action = enforce
postscreen_dnsbl_sites = <blocklist>=127.0.0.[2..11]*3 allow.<blocklist>=127.0.[0..255].0*-2
postscreen_dnsbl_threshold = 3
postscreen_dnsbl_allowlist_threshold = -1
"""

_FOR_USERS = """\
  -o syslog_name=postfix/$service_name
  -o smtpd_sasl_auth_enable=yes
  -o smtpd_sasl_authenticated_header=yes
  -o smtpd_client_restrictions=permit_sasl_authenticated,reject
  -o smtpd_sender_restrictions=$mua_sender_restrictions
  -o smtpd_relay_restrictions=permit_sasl_authenticated,reject
  -o smtpd_reject_unlisted_recipient=no
  -o smtpd_discard_ehlo_keywords=
  -o milter_macro_daemon_name=ORIGINATING
  -o cleanup_service_name=sender-cleanup
"""

_SERVICES = f"""
submission inet n - n - - smtpd
  -o smtpd_tls_security_level=encrypt
{_FOR_USERS}\
submissions inet n - n - - smtpd
  -o smtpd_tls_wrappermode=yes
{_FOR_USERS}\
sender-cleanup unix n - n - 0 cleanup
  -o header_checks=pcre:<etc>/sender_headers
pickup fifo n - n 60 1 pickup
  -o content_filter=
  -o receive_override_options=no_header_body_checks
smtp-amavis unix - - n - 2 smtp
  -o syslog_name=postfix/$service_name
  -o smtp_send_xforward_command=yes
  -o smtp_dns_support_level=disabled
  -o smtp_tls_security_level=none
  -o smtp_bind_address=
<lo>:10025 inet n - n - - smtpd
  -o syslog_name=postfix/smtpd-amavis
  -o content_filter=
  -o receive_override_options=no_header_body_checks,no_unknown_recipient_checks,no_milters
  -o mynetworks=127.0.0.0/8
  -o local_recipient_maps=
  -o smtpd_delay_reject=no
  -o smtpd_client_restrictions=permit_mynetworks,reject
  -o smtpd_helo_restrictions=
  -o smtpd_sender_restrictions=
  -o smtpd_recipient_restrictions=permit_mynetworks,reject
  -o smtpd_data_restrictions=reject_unauth_pipelining
  -o smtpd_end_of_data_restrictions=
  -o smtpd_restriction_classes=
"""

_SENDER_HEADERS = r"""
/^Received:.*(with ESMTPSA|amavisd-new)/ IGNORE
/^Received: from.*127\.0\.0\.1/ IGNORE
/^(User-Agent|X-Mailer|X-Originating-IP|X-Enigmail|X-MS-Reactions):/ IGNORE
/^MIME-Version: 1\.0/ REPLACE MIME-Version: 1.0
/^Message-ID:/i PREPEND X-MS-Reactions: disallow
"""


class DockerMailserver(Stack):
    MAIN = _MAIN
    MASTER = postscreen_services("n") + standard_services("n", without=["pickup"]) + _SERVICES
    strips = ("User-Agent", "X-Mailer", "X-Originating-IP")

    def write_tables(self):
        self.files.local_aliases()
        self.files.table("header_checks", "# No rules.\n")
        self.files.table("sender_headers", _SENDER_HEADERS)
        self.files.table("vhost", "".join(f"{domain}\n" for domain in self.domains))
        self.files.table("vmailbox", "".join(f"{box} {box}/\n" for box in self.mailboxes))
        rows = (f"{address} {','.join(to)}\n" for address, to in self.aliases.items())
        self.files.table("virtual", "".join(rows))

    def run_programs(self):
        filters.run_amavis(self, "$final_bad_header_destiny = D_BOUNCE;", spam=False)
        run_dovecot(self)
        filters.run_opendkim(self, "RemoveOldSignatures yes")
        filters.run_opendmarc(self)
        self.programs.stand_in(stand_ins.policy_service, 10031)

    def rewrite_files(self):
        """A new container. Hooks: postfix-master.cf, postfix-main.cf and user-patches.sh."""
        shutil.rmtree(self.config_dir)
        self.config_dir.mkdir()
        self.files.write()
        self.write_tables()
        for line in self.hook_lines("postfix-master.cf"):
            self.postconf("-P", line)
        if lines := self.hook_lines("postfix-main.cf"):
            self.files.main_cf.write_text(self.files.main_text() + "\n".join(lines) + "\n")
            self.files.backdate()
            self.files.main_cf.write_text(self.postconf("-n") + "\n")
            self.files.backdate()
        if (script := self.hooks / "user-patches.sh").exists():
            run("bash", script, env=os.environ | {"MAIL_CONFIG": str(self.config_dir)})

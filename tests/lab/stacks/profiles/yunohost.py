"""YunoHost, after YunoHost/yunohost at 4c1371d53.

Stand-in: a socketmap for LDAP, which likewise answers for one key and cannot be listed.
"""

from tests.lab.namespace import run
from tests.lab.stacks import filters, stand_ins
from tests.lab.stacks.dovecot import DELIVER, run_dovecot
from tests.lab.stacks.files import standard_services
from tests.lab.stacks.stack import Stack

# It sets no compatibility_level. Its delay between deliveries is five seconds.
_MAIN = """
myhostname = <domain>
mydomain = <domain>
mydestination = localhost
mynetworks = 127.0.0.0/8 [::ffff:127.0.0.0]/104 [::1]/128
append_dot_mydomain = no
alias_maps = hash:<etc>/aliases
recipient_delimiter = +
message_size_limit = 35914708
mailbox_size_limit = 0
virtual_mailbox_domains = <etc>/virtual-mailbox-domains
virtual_mailbox_maps = socketmap:inet:<lo>:3890:accounts, hash:<etc>/app_senders
virtual_alias_domains =
virtual_alias_maps = socketmap:inet:<lo>:3890:aliases
virtual_transport = dovecot
dovecot_destination_recipient_limit = 1
sender_canonical_maps = tcp:<lo>:10001
sender_canonical_classes = envelope_sender
recipient_canonical_maps = tcp:<lo>:10002
recipient_canonical_classes = envelope_recipient, header_recipient
default_destination_rate_delay = 1s
smtp_destination_concurrency_limit = 2
smtp_tls_security_level = may
smtp_header_checks = regexp:<etc>/header_checks
smtp_reply_filter = pcre:<etc>/reply_filter
smtpd_tls_security_level = may
smtpd_tls_auth_only = yes
smtpd_sasl_auth_enable = yes
smtpd_sasl_type = dovecot
smtpd_sasl_path = private/auth
smtpd_sender_login_maps = unionmap:{socketmap:inet:<lo>:3890:accounts, hash:<etc>/app_senders}
smtpd_helo_required = yes
strict_rfc821_envelopes = yes
smtpd_client_recipient_rate_limit = 150
smtpd_milters = inet:<lo>:8891
non_smtpd_milters = inet:<lo>:8891
milter_default_action = accept
milter_mail_macros = i {mail_addr} {client_addr} {client_name} {auth_authen} {auth_type}
smtpd_client_restrictions = permit_mynetworks, permit_sasl_authenticated,
    reject_rbl_client <blocklist>, permit
smtpd_helo_restrictions = permit_mynetworks, permit_sasl_authenticated,
    reject_non_fqdn_hostname, reject_invalid_hostname, permit
smtpd_sender_restrictions = reject_sender_login_mismatch, permit_mynetworks,
    permit_sasl_authenticated, reject_non_fqdn_sender, reject_unknown_sender_domain, permit
smtpd_recipient_restrictions = permit_mynetworks, permit_sasl_authenticated,
    reject_non_fqdn_recipient, reject_unknown_recipient_domain, reject_unauth_destination, permit
"""

_SERVICES = f"""
smtp inet n - y - - smtpd
submission inet n - y - - smtpd
  -o syslog_name=postfix/submission
  -o smtpd_tls_security_level=encrypt
  -o smtpd_sasl_auth_enable=yes
dovecot unix - n n - - pipe
  flags=DRhu user=vmail:vmail argv={DELIVER} -d ${{user}}@${{nexthop}} -a ${{recipient}}
"""


class YunoHost(Stack):
    MAIN = _MAIN
    MASTER = _SERVICES + standard_services("y")
    strips = ("User-Agent", "X-Mailer", "X-Originating-IP")
    has_srs = True

    def install_files(self):
        super().install_files()
        files = (self.files.main_cf, self.files.master_cf)
        self._written = {path: path.read_text() for path in files}

    def write_tables(self):
        self.files.local_aliases()
        if not (self.config_dir / "app_senders").exists():
            self.table("app_senders", "", "hash")
        domains = "".join(f"{domain}\n" for domain in self.domains)
        self.files.table("virtual-mailbox-domains", f"# Written for you.\n{domains}")
        self.files.table("header_checks", f"/^(Received|{'|'.join(self.strips)}):/ IGNORE\n")
        self.files.table("reply_filter", r"/^5(\d\d )5(.* - gsmtp.*)/ 4${1}4$2")

    def run_programs(self):
        run_dovecot(self)
        filters.run_opendkim(self)
        filters.run_postsrsd(self)
        self.programs.stand_in(stand_ins.socketmap, 3890, self._ldap)

    def _ldap(self, table, key):
        if table == "aliases":
            return self.destinations().get(key)
        return key in self.mailboxes and key

    def rewrite_files(self, force=False):
        """`regen-conf` spares a file that was edited, unless forced.

        Hooks: each script in conf_regen/, which gets "pre" and, fourth, the pending directory.
        """
        pending = self.directory / "pending"
        etc = pending / "etc" / "postfix"
        etc.mkdir(parents=True, exist_ok=True)
        (etc / "main.cf").write_text(self.files.main_text())
        (etc / "master.cf").write_text(self.files.fill(self.MASTER))
        for script in sorted(self.hooks.glob("conf_regen/*")):
            run("bash", script, "pre", "", "", pending)
        for path, written in self._written.items():
            new = (etc / path.name).read_text()
            if force or path.read_text() in (written, new):
                path.write_text(new)
                self._written[path] = new

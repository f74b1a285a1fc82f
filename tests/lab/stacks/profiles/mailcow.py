"""mailcow, after mailcow/mailcow-dockerized at 06424670f.

Stand-ins: postfix-tlspol, which knows no policy, and the table of forwarding hosts.
"""

from tests.lab.stacks import filters, stand_ins
from tests.lab.stacks.dovecot import run_dovecot
from tests.lab.stacks.files import postscreen_services, standard_services
from tests.lab.stacks.sql import write_sql_tables
from tests.lab.stacks.stack import Stack

_MARKER = "# Overrides #\n"

_MAIN = """
compatibility_level = 3.7
mail_name = Postcow
mydestination = localhost.localdomain, localhost
mynetworks_style = subnet
parent_domain_matches_subdomains = debug_peer_list, fast_flush_domains, mynetworks
alias_maps = hash:<etc>/aliases
recipient_delimiter = +
message_size_limit = 104857600
mailbox_size_limit = 0
delay_warning_time = 4h
bounce_queue_lifetime = 1d
proxy_read_maps = proxy:mysql:<etc>/sql/tls_in.cf, proxy:mysql:<etc>/sql/by_mx.cf,
    $virtual_mailbox_domains, $virtual_mailbox_maps, $virtual_alias_maps, $relay_domains,
    $relay_recipient_maps, $recipient_canonical_maps, $transport_maps, $smtp_tls_policy_maps,
    $sender_dependent_default_transport_maps, $smtp_sasl_password_maps, $smtpd_sender_login_maps,
    $local_recipient_maps
virtual_mailbox_domains = proxy:mysql:<etc>/sql/domains.cf
virtual_mailbox_maps = proxy:mysql:<etc>/sql/mailboxes.cf
virtual_alias_maps = proxy:mysql:<etc>/sql/aliases.cf
virtual_transport = lmtp:inet:<lo>:2525
lmtp_destination_recipient_limit = 1
relay_domains = proxy:mysql:<etc>/sql/unused.cf
relay_recipient_maps = proxy:mysql:<etc>/sql/unused.cf
recipient_canonical_maps = proxy:mysql:<etc>/sql/unused.cf
recipient_canonical_classes = envelope_recipient
transport_maps = pcre:<etc>/custom_transport, pcre:<etc>/local_transport,
    proxy:mysql:<etc>/sql/transports.cf
sender_dependent_default_transport_maps = proxy:mysql:<etc>/sql/sender_transport.cf
smtp_sender_dependent_authentication = yes
smtp_sasl_auth_enable = yes
smtp_sasl_password_maps = proxy:mysql:<etc>/sql/relay_login.cf
smtp_sasl_security_options =
smtp_sasl_mechanism_filter = plain, login
smtp_dns_support_level = dnssec
smtp_tls_security_level = dane
smtp_tls_protocols = >=TLSv1.2
smtp_tls_policy_maps = proxy:mysql:<etc>/sql/tls_policy.cf socketmap:inet:<lo>:8642:QUERY
smtp_header_checks = pcre:<etc>/anonymize_headers
smtpd_tls_security_level = may
smtpd_tls_auth_only = yes
smtpd_tls_received_header = yes
smtpd_sasl_auth_enable = yes
smtpd_sasl_authenticated_header = yes
smtpd_sasl_type = dovecot
smtpd_sasl_path = inet:<lo>:10101
smtpd_sender_login_maps = proxy:mysql:<etc>/sql/aliases.cf
smtpd_helo_required = yes
smtpd_forbid_bare_newline = yes
smtpd_discard_ehlo_keywords = chunking, silent-discard, smtputf8
smtpd_soft_error_limit = 3
smtpd_hard_error_limit = ${stress?1}${stress:5}
smtpd_error_sleep_time = 10s
plaintext_reject_code = 550
smtpd_milters = inet:<lo>:9900
non_smtpd_milters = inet:<lo>:9900
milter_default_action = tempfail
milter_mail_macros = i {mail_addr} {client_addr} {client_name} {auth_authen}
smtpd_sender_restrictions = reject_authenticated_sender_login_mismatch, permit_mynetworks,
    permit_sasl_authenticated, reject_unlisted_sender, reject_unknown_sender_domain
smtpd_relay_restrictions = permit_mynetworks, permit_sasl_authenticated, defer_unauth_destination
smtpd_recipient_restrictions = check_recipient_mx_access proxy:mysql:<etc>/sql/by_mx.cf,
    permit_sasl_authenticated, permit_mynetworks,
    check_recipient_access proxy:mysql:<etc>/sql/tls_in.cf,
    reject_invalid_helo_hostname, reject_unauth_destination
smtpd_data_restrictions = reject_unauth_pipelining, permit
postscreen_access_list = permit_mynetworks, cidr:<etc>/postscreen_access, tcp:<lo>:10027
postscreen_cache_map = proxy:btree:$data_directory/postscreen_cache
postscreen_denylist_action = drop
postscreen_greet_action = enforce
postscreen_dnsbl_action = enforce
postscreen_dnsbl_threshold = 6
postscreen_discard_ehlo_keywords = chunking, silent-discard, smtputf8, dsn
"""

_AT_EACH_START = """
postscreen_dnsbl_sites = <blocklist>=127.0.0.[4..7]*6 <blocklist>=127.0.0.2*3
    allow.<blocklist>=127.0.[0..255].0*-2
myhostname = <host>
"""

_FOR_USERS = """\
  -o smtpd_client_restrictions=permit_mynetworks,permit_sasl_authenticated,reject
  -o cleanup_service_name=smtp_sender_cleanup
"""

_FOR_CONTAINERS = """\
  -o smtpd_client_restrictions=permit_mynetworks,reject
  -o smtpd_milters=
  -o non_smtpd_milters=
"""

# 10025, 10465 and 10587 are for a load balancer, 588 for webmail, 589 for the watchdog,
# 590 for the quarantine and 591 for copies.
_SERVICES = f"""
10025 inet n - n - 1 postscreen
  -o postscreen_upstream_proxy_protocol=haproxy
smtps inet n - n - - smtpd
  -o smtpd_tls_wrappermode=yes
{_FOR_USERS}\
10465 inet n - n - - smtpd
  -o smtpd_upstream_proxy_protocol=haproxy
  -o smtpd_tls_wrappermode=yes
{_FOR_USERS}\
submission inet n - n - - smtpd
  -o syslog_name=postfix/submission
  -o smtpd_tls_security_level=encrypt
{_FOR_USERS}\
10587 inet n - n - - smtpd
  -o smtpd_upstream_proxy_protocol=haproxy
  -o smtpd_tls_security_level=encrypt
{_FOR_USERS}\
588 inet n - n - - smtpd
  -o smtpd_tls_auth_only=no
  -o smtpd_sender_restrictions=check_sasl_access,regexp:<etc>/own_logins,\
reject_authenticated_sender_login_mismatch,permit_mynetworks,permit_sasl_authenticated,\
reject_unlisted_sender,reject_unknown_sender_domain
{_FOR_USERS}\
589 inet n - n - - smtpd
  -o cleanup_service_name=watchdog_cleanup
{_FOR_CONTAINERS}\
590 inet n - n - - smtpd
{_FOR_CONTAINERS}\
591 inet n - n - - smtpd
{_FOR_CONTAINERS}\
smtp_sender_cleanup unix n - y - 0 cleanup
  -o header_checks=$smtp_header_checks
smtp_enforced_tls unix - - n - - smtp
  -o syslog_name=enforced-tls-smtp
  -o smtp_tls_security_level=encrypt
  -o smtp_delivery_status_filter=pcre:<etc>/tls_failures_bounce
smtp_via_transport_maps unix - - n - - smtp
  -o smtp_sasl_password_maps=proxy:mysql:<etc>/sql/unused.cf
pickup fifo n - n 60 1 pickup
qmgr fifo n - n 300 1 qmgr
lmtp unix - - n - - lmtp flags=O
watchdog_cleanup unix n - n - 0 cleanup
  -o queue_service_name=watchdog_qmgr
watchdog_qmgr fifo n - n 300 1 qmgr
  -o rewrite_service_name=watchdog_rewrite
watchdog_rewrite unix - - n - - trivial-rewrite
  -o local_transport=watchdog_discard
watchdog_discard unix - - n - - discard
"""

_TABLES = {
    "anonymize_headers": r"""
        if /^Received:.*\(Authenticated sender: /
        /\sby \S+ \(Postcow\) with (.*)/
          REPLACE Received: from [127.0.0.1] (localhost [127.0.0.1]) by localhost with $1
        endif
        /^X-(Originating-IP|Forward|Enigmail)/ IGNORE
    """,
    "tls_failures_bounce": r"/^4(\.\d+\.\d+ TLS is required.*|\.7\.5.*)/ 5$1",
    "local_transport": "/^watchdog@localhost$/ watchdog_discard:\n/localhost$/ local:\n",
    "own_logins": r"/@mailcow\.local$/ OK",
    "custom_transport": "",
    "postscreen_access": "192.0.2.0/24 permit\n",
}

_QUERIES = {
    "domains": "SELECT name FROM domain WHERE name = '%s'",
    "mailboxes": "SELECT 'maildir:%d/%u/' FROM mailbox WHERE address = '%s'",
    "aliases": "SELECT goto FROM alias WHERE address = '%s'",
    "unused": "SELECT name FROM domain WHERE name = '%s' AND FALSE",
    "transports": "SELECT CONCAT('smtp_via_transport_maps:', hop) FROM route WHERE name = '%s'",
    "by_mx": "SELECT CONCAT('FILTER smtp_via_transport_maps:', hop) FROM mx WHERE '%s' REGEXP name",
    "tls_policy": "SELECT policy FROM tls_policy WHERE name = '%s'",
    "tls_in": "SELECT 'reject_plaintext_session' FROM tls_in JOIN alias ON goto = mailbox"
    " WHERE address = '%u@%d'",
    # Any whole address gets an answer, whether or not it is ours.
    "sender_transport": "SELECT CONCAT(IF(EXISTS(SELECT 1 FROM tls_out JOIN alias"
    " ON goto = mailbox WHERE address = '%u@%d'), 'smtp_enforced_tls:', 'smtp:'),"
    " COALESCE((SELECT hop FROM relay WHERE sender IN ('%s', '%d') LIMIT 1), ''))",
    "relay_login": "SELECT login FROM relay WHERE sender IN ('%s', '%d') AND login != '' LIMIT 1",
}


class Mailcow(Stack):
    MAIN = _MAIN + _MARKER + _AT_EACH_START
    MASTER = (
        postscreen_services(
            "n",
            "smtpd_sasl_auth_enable=no",
            "smtpd_sender_restrictions=permit_mynetworks,reject_unlisted_sender,"
            "reject_unknown_sender_domain",
        )
        + standard_services("n", without=["pickup", "qmgr", "lmtp"])
        + _SERVICES
    )
    strips = ("X-Originating-IP",)
    spam = "refused"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._choices = {
            "tls_in(mailbox)": [],
            "tls_out(mailbox)": [],
            "relay(sender, hop, login)": [],
            "tls_policy(name, policy)": [],
            "route(name, hop)": [],
            "mx(name, hop)": [],
        }

    def enforce_tls_in(self, mailbox):
        self._choose("tls_in(mailbox)", mailbox)

    def enforce_tls_out(self, mailbox):
        self._choose("tls_out(mailbox)", mailbox)

    def relay_sender(self, sender, next_hop, login=""):
        """`sender` is a mailbox or a domain, and `login` is "name:password"."""
        self._choose("relay(sender, hop, login)", sender, next_hop, login)

    def set_tls_policy(self, destination, policy):
        self._choose("tls_policy(name, policy)", destination, policy)

    def route(self, destination, next_hop, by_mx=False):
        """With `by_mx`, `destination` is a pattern for the names of the recipient's MX hosts."""
        self._choose("mx(name, hop)" if by_mx else "route(name, hop)", destination, next_hop)

    def _choose(self, table, *row):
        self._choices[table].append(row)
        self.accounts_changed()

    def write_tables(self):
        self.files.local_aliases()
        for name, text in _TABLES.items():
            self.files.table(name, text, secret=name == "custom_transport")
        accounts = {
            "domain(name)": zip(self.domains),
            "mailbox(address)": zip(self.mailboxes),
            "alias(address, goto)": self.destinations().items(),
        }
        write_sql_tables(self, accounts | self._choices, _QUERIES)

    def run_programs(self):
        signing = 'use_domain = "envelope"; allow_hdrfrom_mismatch = true;'
        filters.run_rspamd(self, 9900, signing)
        run_dovecot(self)
        self.programs.stand_in(stand_ins.socketmap, 8642, lambda table, key: None)
        self.programs.stand_in(stand_ins.tcp_table, 10027, "DUNNO")

    def rewrite_files(self):
        """A start cuts main.cf at the marker and leaves master.cf alone. Hook: extra.cf."""
        kept = self.files.main_cf.read_text().partition(_MARKER)[0]
        extra = "".join(f"{line}\n" for line in self.hook_lines("extra.cf"))
        self.files.main_cf.write_text(kept + _MARKER + self.files.fill(_AT_EACH_START) + extra)
        self.files.backdate()

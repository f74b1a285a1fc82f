"""iRedMail with MariaDB, after iredmail/iRedMail at e0fe4fc2.

Stand-ins: iRedAPD and Dovecot's quota service. Left out: mlmmj, but not its return port.
"""

from tests.lab.stacks import filters, stand_ins
from tests.lab.stacks.dovecot import DELIVER, run_dovecot
from tests.lab.stacks.files import postscreen_services, standard_services
from tests.lab.stacks.sql import write_sql_tables
from tests.lab.stacks.stack import Stack

_MAIN = """
compatibility_level = 3.6
myhostname = <host>
myorigin = <host>
mydomain = <host>
mydestination = $myhostname, localhost, localhost.localdomain
mynetworks = 127.0.0.1
alias_maps = hash:<etc>/aliases
recipient_delimiter = +
message_size_limit = 15728640
smtputf8_enable = no
enable_long_queue_ids = yes
enable_original_recipient = no
allow_percent_hack = no
swap_bangpath = no
show_user_unknown_table_name = no
proxy_read_maps = $virtual_mailbox_domains $virtual_mailbox_maps $virtual_alias_maps $relay_domains
    $transport_maps $sender_dependent_relayhost_maps $sender_bcc_maps $recipient_bcc_maps
    $smtpd_sender_login_maps $local_recipient_maps
virtual_mailbox_domains = proxy:mysql:<etc>/sql/domains.cf
virtual_mailbox_maps = proxy:mysql:<etc>/sql/mailboxes.cf
virtual_alias_domains =
virtual_alias_maps = proxy:mysql:<etc>/sql/aliases.cf
virtual_transport = dovecot
dovecot_destination_recipient_limit = 1
relay_domains = $mydestination proxy:mysql:<etc>/sql/unused.cf
transport_maps = proxy:mysql:<etc>/sql/user_transport.cf proxy:mysql:<etc>/sql/domain_transport.cf
sender_dependent_relayhost_maps = proxy:mysql:<etc>/sql/sender_relay.cf
sender_bcc_maps = proxy:mysql:<etc>/sql/sender_bcc.cf
recipient_bcc_maps = proxy:mysql:<etc>/sql/unused.cf
content_filter = smtp-amavis:[<lo>]:10024
smtp-amavis_destination_recipient_limit = 1
header_checks = pcre:<etc>/header_checks
body_checks = pcre:<etc>/body_checks
smtp_tls_security_level = may
smtpd_tls_security_level = may
smtpd_sasl_type = dovecot
smtpd_sasl_path = private/auth
smtpd_sender_login_maps = proxy:mysql:<etc>/sql/mailboxes.cf
smtpd_command_filter = pcre:<etc>/command_filter
smtpd_discard_ehlo_keywords = chunking
smtpd_reject_unlisted_sender = yes
smtpd_helo_required = yes
smtpd_helo_restrictions = permit_mynetworks permit_sasl_authenticated
    check_helo_access pcre:<etc>/helo_access
    reject_non_fqdn_helo_hostname reject_unknown_helo_hostname
smtpd_sender_restrictions = reject_non_fqdn_sender reject_unlisted_sender
    permit_mynetworks permit_sasl_authenticated
    check_sender_access pcre:<etc>/sender_access reject_unknown_sender_domain
smtpd_recipient_restrictions = reject_non_fqdn_recipient reject_unlisted_recipient
    check_policy_service inet:<lo>:7777 permit_mynetworks permit_sasl_authenticated
    reject_unauth_destination check_policy_service inet:<lo>:12340
smtpd_data_restrictions = reject_unauth_pipelining
smtpd_end_of_data_restrictions = check_policy_service inet:<lo>:7777
postscreen_access_list = permit_mynetworks cidr:<etc>/postscreen_access
postscreen_greet_action = drop
postscreen_denylist_action = drop
postscreen_dnsbl_action = drop
postscreen_dnsbl_threshold = 2
postscreen_dnsbl_sites = <blocklist>=127.0.0.[2..11]*3
"""

_FOR_USERS = """\
  -o syslog_name=postfix/submission
  -o smtpd_sasl_auth_enable=yes
  -o smtpd_client_restrictions=permit_sasl_authenticated,reject
  -o content_filter=smtp-amavis:[<lo>]:10026
"""

_FROM_AMAVIS = """\
  -o syslog_name=postfix/from-amavis
  -o content_filter=
  -o mynetworks=127.0.0.0/8
  -o local_header_rewrite_clients=
  -o local_recipient_maps=
  -o strict_rfc821_envelopes=yes
  -o smtpd_tls_security_level=none
  -o smtpd_delay_reject=no
  -o smtpd_restriction_classes=
  -o smtpd_client_restrictions=permit_mynetworks,reject
  -o smtpd_helo_restrictions=
  -o smtpd_sender_restrictions=
  -o smtpd_recipient_restrictions=permit_mynetworks,reject
  -o smtpd_end_of_data_restrictions=
"""

_SERVICES = f"""
submission inet n - n - - smtpd
  -o smtpd_tls_security_level=encrypt
{_FOR_USERS}\
465 inet n - n - - smtpd
  -o smtpd_tls_wrappermode=yes
{_FOR_USERS}\
pickup unix n - n 60 1 pickup
  -o content_filter=smtp-amavis:[<lo>]:10026
dovecot unix - n n - - pipe
  flags=DRh user=vmail:vmail argv={DELIVER} -d ${{user}}@${{domain}}
smtp-amavis unix - - n - 2 smtp
  -o syslog_name=postfix/amavis
  -o smtp_send_xforward_command=yes
  -o smtp_dns_support_level=disabled
  -o smtp_bind_address=
<lo>:10025 inet n - n - - smtpd
  -o receive_override_options=no_header_body_checks,no_unknown_recipient_checks,no_address_mappings
{_FROM_AMAVIS}\
<lo>:10028 inet n - n - - smtpd
  -o receive_override_options=no_header_body_checks,no_unknown_recipient_checks
{_FROM_AMAVIS}\
"""

_TABLES = {
    # bigmail.test stands for the large providers, whose servers never greet with the bare domain.
    "helo_access": r"""
        /^(localhost(\.localdomain)?|.*\.local|[\d.]+)$/ REJECT Not a server's name
        /^bigmail\.test$/ REJECT Not your name
        /^\[[\d.]+\]$/ OK
        /\badsl\b|\d+[.-]\d+[.-]\d+[.-]\d+/ REJECT A dynamic address
    """,
    "command_filter": r"/^(RCPT TO:\s*<)'(\S+)'(>.*)/ $1$2$3",
    "header_checks": "",
    "body_checks": "",
    "sender_access": "",
    "postscreen_access": "",
}

_QUERIES = {
    "domains": "SELECT name FROM domain WHERE name = '%s'",
    "mailboxes": "SELECT address FROM mailbox WHERE address = '%s'",
    "aliases": "SELECT goto FROM alias WHERE address = '%s'",
    "unused": "SELECT name FROM domain WHERE name = '%s' AND FALSE",
    "user_transport": "SELECT 'dovecot' FROM mailbox WHERE address = '%u@%d' AND FALSE",
    "domain_transport": "SELECT 'dovecot' FROM domain WHERE name = '%s'",
    "sender_relay": "SELECT hop FROM relay WHERE sender = '%s'",
    "sender_bcc": "SELECT copy FROM bcc WHERE sender = '%s'",
}


class IRedMail(Stack):
    MAIN = _MAIN
    MASTER = postscreen_services("y") + standard_services("n", without=["pickup"]) + _SERVICES
    hides_client = False
    greylists = True
    spam = "discarded"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._relays, self._copies, self._seen = {}, {}, set()

    def relay_sender(self, sender, next_hop):
        """`sender` is an address or "@domain"."""
        self._relays[sender] = next_hop
        self.accounts_changed()

    def copy_sender(self, sender, copy_to):
        self._copies[sender] = copy_to
        self.accounts_changed()

    def write_tables(self):
        self.files.local_aliases()
        for name, text in _TABLES.items():
            self.files.table(name, text, secret=True)
        tables = {
            "domain(name)": zip(self.domains),
            "mailbox(address)": zip(self.mailboxes),
            "alias(address, goto)": self.destinations().items(),
            "relay(sender, hop)": self._relays.items(),
            "bcc(sender, copy)": self._copies.items(),
        }
        write_sql_tables(self, tables, _QUERIES)

    def run_programs(self):
        local = "$policy_bank{'MYNETS'} = {originating => 1}; @local_domains_maps = (1);"
        filters.run_amavis(
            self, f"{local} $localhost_name = $myhostname;", signs=True, verifies=True
        )
        run_dovecot(self)
        self.programs.stand_in(stand_ins.policy_service, 7777, self._iredapd)
        self.programs.stand_in(stand_ins.policy_service, 12340)

    def _iredapd(self, request):
        """Refuses a stranger who uses a hosted domain, and defers others the first time."""
        client, sender = request["client_address"], request["sender"]
        if request["protocol_state"] != "RCPT" or request["sasl_username"] or client == "127.0.0.1":
            return "DUNNO"
        if sender.rpartition("@")[2].lower() in self.domains:
            return "REJECT Log in to send from this domain"
        if (triplet := (client, sender, request["recipient"])) not in self._seen:
            self._seen.add(triplet)
            return "451 4.7.1 Greylisted"
        return "DUNNO"

    def rewrite_files(self):
        """iRedMail writes the files once. Its upgrades are made by hand."""

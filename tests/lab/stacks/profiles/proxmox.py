"""Proxmox Mail Gateway with TLS switched on, after proxmox/pmg-api at 0915894.

Stand-ins: its greylisting policy service, and its filter, which here passes all mail and no
XFORWARD. Dovecot and the address `inside` play the mail server behind the gateway.
"""

import smtplib

from tests.lab.stacks import stand_ins
from tests.lab.stacks.dovecot import run_dovecot
from tests.lab.stacks.files import postscreen_services, standard_services
from tests.lab.stacks.stack import Stack

_MAIN = """
compatibility_level = 3.6
mail_name = Proxmox
myhostname = <host>
mydomain = <domain>
mydestination = localhost, $myhostname
mynetworks = 127.0.0.0/8 <address> <inside>
append_dot_mydomain = yes
alias_maps = hash:<etc>/aliases
recipient_delimiter = +
message_size_limit = 10485760
best_mx_transport = local
parent_domain_matches_subdomains = mynetworks, smtpd_access_maps
relay_domains = hash:<etc>/domains
relay_transport = lmtp:inet:<lo>:2525
transport_maps = hash:<etc>/transport
content_filter = scan:<lo>:10024
default_destination_concurrency_limit = 40
smtp_destination_concurrency_limit = 20
smtp_tls_security_level = may
smtp_tls_policy_maps = hash:<etc>/tls_policy
lmtp_tls_security_level = $smtp_tls_security_level
lmtp_tls_policy_maps = $smtp_tls_policy_maps
smtpd_tls_security_level = may
smtpd_forbid_bare_newline = normalize
smtpd_sender_restrictions = permit_mynetworks reject_non_fqdn_sender
    check_client_access cidr:<etc>/clients check_sender_access regexp:<etc>/addresses
smtpd_recipient_restrictions = permit_mynetworks reject_unauth_destination
    reject_non_fqdn_recipient check_recipient_access regexp:<etc>/addresses
    check_policy_service inet:<lo>:10022
smtpd_data_restrictions = reject_unauth_pipelining
postscreen_access_list = permit_mynetworks, cidr:<etc>/clients
postscreen_greet_action = enforce
"""

_PORT_25 = (
    "content_filter=scan:<lo>:10024",
    "receive_override_options=no_address_mappings",
    "smtpd_discard_ehlo_keywords=silent-discard,dsn",
    "mynetworks=127.0.0.0/8,<address>",
)

# Mail may come back from the filter at twice its size.
_SERVICES = """
pickup fifo n - n 60 1 pickup
qmgr fifo n - n 300 1 qmgr
cleanup unix n - n - 0 cleanup
  -o message_size_limit=20971520
scan unix - - n - 10 lmtp
  -o lmtp_send_xforward_command=yes
  -o lmtp_connection_cache_on_demand=no
26 inet n - n - 100 smtpd
  -o content_filter=scan:<lo>:10023
  -o smtpd_sender_restrictions=
  -o smtpd_recipient_restrictions=permit_mynetworks,reject_unauth_destination
  -o smtpd_data_restrictions=
  -o smtpd_forbid_bare_newline=no
<lo>:10025 inet n - n - - smtpd
  -o message_size_limit=20971520
  -o content_filter=
  -o mynetworks=127.0.0.0/8
  -o smtpd_authorized_xforward_hosts=127.0.0.0/8
  -o receive_override_options=no_unknown_recipient_checks,no_header_body_checks
  -o local_recipient_maps=
  -o smtpd_tls_security_level=none
  -o smtpd_restriction_classes=
  -o smtpd_sender_restrictions=
  -o smtpd_recipient_restrictions=permit_mynetworks,reject
"""


class Proxmox(Stack):
    MAIN = _MAIN
    MASTER = (
        postscreen_services("n", *_PORT_25)
        + standard_services("n", without=["pickup", "qmgr", "cleanup", "proxywrite"])
        + _SERVICES
    )
    users_port = 26
    has_aliases = False
    has_blocklist = False
    has_dkim = False
    knows_users = False
    greylists = True

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.inside = self.files.words["inside"] = self.lab.new_address()
        self._seen = set()

    def login(self, to, message, sender, **options):
        """Users log in at the server behind, which hands their mail to the internal port."""
        return self.submit(to, message, sender, source=self.inside, port=26, **options)

    def write_tables(self):
        self.files.local_aliases()
        self.files.table("clients")
        self.files.table("addresses")
        domains = "".join(f"{domain} 1\n" for domain in self.domains)
        for name, text in {"domains": domains, "transport": "", "tls_policy": ""}.items():
            self.tool("postmap", f"hash:{self.files.table(name, text)}")

    def run_programs(self):
        run_dovecot(self)
        self.programs.stand_in(stand_ins.policy_service, 10022, self._greylist)
        for port in (10023, 10024):
            self.programs.stand_in(stand_ins.relay, port, self._connect_back, True)

    def _connect_back(self, recipient):
        return smtplib.SMTP(self.loopback, 10025, self.hostname, 120)

    def _greylist(self, request):
        triplet = (request["client_address"], request["sender"], request["recipient"])
        known = triplet in self._seen
        self._seen.add(triplet)
        return "DUNNO" if known else "DEFER_IF_PERMIT Come back later"

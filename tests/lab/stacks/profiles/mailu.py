"""Mailu, after Mailu/Mailu at bbb1c206.

nginx ends TLS and passes the client by XCLIENT; for users, Mailu has Dovecot's proxy do the same.
Stand-ins: podop with the admin service behind it, and the MTA-STS daemon.
"""

import re

from tests.lab.nameserver import ADDRESS as NAMESERVER
from tests.lab.namespace import add_address
from tests.lab.stacks import filters, stand_ins
from tests.lab.stacks.dovecot import PASSWORD, run_dovecot
from tests.lab.stacks.files import standard_services
from tests.lab.stacks.stack import Stack

_MAIN = """
compatibility_level = 3.6
mydomain = <domain>
myhostname = <host>
myorigin = $mydomain
mydestination =
mynetworks = 127.0.0.1/32 192.168.203.0/24
alias_maps =
recipient_delimiter = +
message_size_limit = 50000000
delay_warning_time = 5m
notify_classes = resource, software, delay
podop = socketmap:inet:<lo>:8640:
virtual_alias_domains =
virtual_alias_maps = ${podop}alias
virtual_mailbox_domains = ${podop}domain
virtual_mailbox_maps = ${podop}mailbox
virtual_transport = lmtp:inet:<lo>:2525
lmtp_host_lookup = native
relay_domains = ${podop}transport
transport_maps = lmdb:<etc>/transport.map, ${podop}transport
sender_canonical_maps = ${podop}sendermap
sender_canonical_classes = envelope_sender
recipient_canonical_maps = ${podop}recipientmap
recipient_canonical_classes = envelope_recipient, header_recipient
smtp_dns_support_level = dnssec
smtp_tls_security_level = dane
smtp_tls_dane_insecure_mx_policy = dane
smtp_tls_policy_maps = lmdb:<etc>/tls_policy.map, ${podop}dane, socketmap:inet:<lo>:8641:postfix
postscreen_upstream_proxy_protocol = haproxy
smtpd_authorized_xclient_hosts = 192.168.203.0/24
smtpd_sender_login_maps = ${podop}senderlogin
smtpd_sasl_type = dovecot
smtpd_sasl_path = private/auth
smtpd_helo_required = yes
smtpd_forbid_bare_newline = yes
smtpd_milters = inet:<lo>:11332
milter_default_action = tempfail
milter_mail_macros = i {mail_addr} {client_addr} {client_name} {auth_authen}
check_ratelimit = check_sasl_access ${podop}senderrate
smtpd_client_restrictions = permit_mynetworks, reject_non_fqdn_sender,
    reject_unknown_sender_domain, reject_unknown_recipient_domain, permit
smtpd_relay_restrictions = permit_mynetworks, permit_sasl_authenticated, reject_unauth_destination
"""

_SERVICES = """
smtp inet n - n - - smtpd
smtpd pass - - n - - smtpd
10025 inet n - n - - smtpd
  -o smtpd_sasl_auth_enable=yes
  -o smtpd_discard_ehlo_keywords=pipelining,silent-discard
  -o smtpd_client_restrictions=$check_ratelimit,reject_unlisted_sender,\
reject_authenticated_sender_login_mismatch,permit
  -o smtpd_reject_unlisted_recipient=no
  -o cleanup_service_name=outclean
outclean unix n - n - 0 cleanup
  -o header_checks=pcre:<etc>/outgoing_headers
  -o nested_header_checks=
polite unix - - n - - smtp
turtle unix - - n - - smtp
"""

_OUTGOING_HEADERS = r"""
/^(Received|User-Agent|X-Mailer|X-Originating-IP|X-Enigmail|X-Pgp-Agent):/ IGNORE
/^(MIME-Version:\s*[\d.]+)\s./ REPLACE $1
"""

_FRONT = f"""
load_module /usr/lib/nginx/modules/ngx_mail_module.so;
daemon off;
user www-data;
pid <home>/nginx.pid;
events {{ }}
mail {{
  server_name <host>;
  resolver {NAMESERVER};
  auth_http <lo>:8000/;
  proxy_pass_error_message on;
  ssl_certificate <certificate>;
  ssl_certificate_key <private_key>;
  smtp_capabilities PIPELINING "SIZE 50000000" ENHANCEDSTATUSCODES 8BITMIME DSN;
  server {{ listen <public_address>:25; protocol smtp; starttls on; smtp_auth none; }}
  server {{ listen <public_address>:587; protocol smtp; starttls only; }}
  server {{ listen <public_address>:465 ssl; protocol smtp; }}
}}
"""


class Mailu(Stack):
    MAIN = _MAIN
    MASTER = _SERVICES + standard_services("n", without=["showq", "local", "virtual", "proxywrite"])
    strips = ("User-Agent", "X-Mailer", "X-Originating-IP")
    has_blocklist = False  # they only add to rspamd's score
    has_srs = True
    users_port = 10025
    spam = "refused"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.container_address = "192.168.203." + self.loopback.rpartition(".")[2]
        add_address(self.container_address)
        self.files.words["address"] = self.container_address
        self._relayed, self._policies = {}, {}

    def add_relayed_domain(self, domain, route):
        """`route` is a transport and next hop."""
        self._relayed[domain] = route
        self.lab.dns.set(domain, "MX", f"10 {self.hostname}.")

    def set_tls_policy(self, destination, policy):
        """As the domain's DANE records ("dane-only") or its MTA-STS policy would."""
        self._policies[destination] = policy

    def write_tables(self):
        self.files.table("outgoing_headers", _OUTGOING_HEADERS)
        for name in ("transport.map", "tls_policy.map"):
            if not (self.config_dir / name).exists():
                self.table(name, "")

    def run_programs(self):
        filters.run_rspamd(self, 11332, "")
        run_dovecot(self)
        self.programs.stand_in(stand_ins.socketmap, 8640, self._podop)
        self.programs.stand_in(stand_ins.socketmap, 8641, lambda _, key: self._policies.get(key))
        self.programs.stand_in(stand_ins.nginx_auth, 8000, self._admit)
        command = "nginx -e stderr -c <home>/nginx.conf"
        self.programs.run("nginx", "root", command, 465, _FRONT, self.address)

    def _admit(self, request):
        user = request["Auth-Method"] != "none"
        if user and (
            request["Auth-User"] not in self.mailboxes or request["Auth-Pass"] != PASSWORD
        ):
            return {"Auth-Status": "Wrong login"}
        port = 10025 if user else 25
        return {"Auth-Status": "OK", "Auth-Server": self.container_address, "Auth-Port": port}

    def _podop(self, table, key):
        local, at, domain = key.rpartition("@")
        match table:
            case "domain":
                return key in self.domains and key
            case "mailbox":
                return key in self.mailboxes and key
            case "alias" | "senderlogin":
                return self.destinations().get(key) if at else table == "alias" and key
            case "transport":
                return self._relayed.get(domain)
            case "dane":
                return self._policies.get(key) == "dane-only" and "dane-only"
            case "sendermap" if local and domain not in self.domains:
                return f"SRS0=hash=tt={domain}={local}@{self.domain}"
            case "recipientmap" if found := re.fullmatch("(?i)SRS0=hash=tt=(.+?)=(.+)", local):
                return f"{found[2]}@{found[1]}"
        return None

    def rewrite_files(self):
        """A start writes both files. Hooks: postfix.cf and postfix.master, a setting a line."""
        self.files.write()
        for name, option in (("postfix.cf", "-e"), ("postfix.master", "-Me")):
            for line in self.hook_lines(name):
                self.postconf(option, line)

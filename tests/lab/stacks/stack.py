"""What tests can do with any of the stacks."""

import contextlib
import functools
import shutil
import smtplib
import socket
import ssl
import time
import tomllib

from tests.lab.host import merged
from tests.lab.lab import OUTSIDE
from tests.lab.mail import Mail
from tests.lab.opendkim import add_key_record
from tests.lab.process import command_line
from tests.lab.stacks.dovecot import PASSWORD
from tests.lab.stacks.files import PostfixFiles
from tests.lab.stacks.package import MAIL_OWNER, PackagedHost
from tests.lab.stacks.programs import Programs
from tests.lab.waiting import wait_for

GTUBE = b"XJS*C4JDBQADN1.NSBN3*2IDNEN*GTUBE-STANDARD-ANTI-UBE-TEST-EMAIL*C.34X\r\n"


def refusal(error):
    """The code and text of the reply for which smtplib raised `error`."""
    if isinstance(error, smtplib.SMTPRecipientsRefused):
        [(code, text)] = error.recipients.values()
    else:
        code, text = error.smtp_code, error.smtp_error
    return code, text.decode()


class Stack(PackagedHost):
    """A profile gives MAIN, MASTER, `write_tables`, `run_programs` and `rewrite_files`."""

    MAIN = MASTER = ""  # see PostfixFiles.fill
    # What the stack does, for tests to choose by.
    strips = ()  # header fields that a user's mail loses
    hides_client = True  # no Received field of a user's mail names their address
    users_port = 587  # Postfix's, behind any proxy
    has_aliases = True  # and further domains
    has_blocklist = True
    has_dkim = True
    knows_users = True  # or else it accepts mail for anybody, and bounces it
    has_srs = False
    greylists = False
    spam = None  # what becomes of a stranger's GTUBE: "refused" or "discarded"

    def __init__(self, lab, domain, address, users):
        super().__init__(lab, domain, address)
        self.loopback = lab.new_loopback()
        self.domains = []
        self.mailboxes = [f"{user}@{domain}" for user in users]
        self.aliases = {}
        self.proposed = None  # the domains for which `setup` made keys unasked
        self.hooks = self.directory / "hooks"  # the files that `regenerate` honours
        self.hooks.mkdir()
        self.programs = Programs(self)
        self.files = PostfixFiles(self)
        shutil.chown(self.maildir, MAIL_OWNER, MAIL_OWNER)
        self._add_domain_records(domain)

    @property
    def user(self):
        return self.mailboxes[0]

    # For profiles

    def write_tables(self):
        """Brings Postfix's tables up to `domains`, `mailboxes` and `aliases`."""
        raise NotImplementedError

    def run_programs(self):
        """Names the programs beside Postfix. Called again after each change of accounts."""
        raise NotImplementedError

    def rewrite_files(self):
        """What the stack's own tooling does to main.cf and master.cf."""
        self.files.write()

    def install_files(self):
        self.files.write()

    def hook_lines(self, name):
        """The lines of a file in `hooks`, without comments."""
        path = self.hooks / name
        lines = path.read_text().splitlines() if path.exists() else []
        return [line for line in lines if line.strip() and not line.startswith("#")]

    def destinations(self):
        """Aliases, and each mailbox as an alias of itself, as most stacks store them."""
        own = {mailbox: mailbox for mailbox in self.mailboxes}
        return own | {address: ",".join(to) for address, to in self.aliases.items()}

    # Life

    def start(self):
        """Starts the stack without the product."""
        self.lab.dns.publish()
        self.install_files()
        self._apply_accounts()
        self.start_postfix()

    def stop(self):
        super().stop()
        self.programs.stop()

    def regenerate(self, **options):
        """Has the stack write its Postfix files again, as at an update, and restarts Postfix."""
        self.stop_postfix()
        self.rewrite_files(**options)
        self.files.backdate()
        self.start_postfix()

    def switch_on(self, sends=True, receives=False, config=None):
        """Runs `setup`, publishes its records and starts the daemons. `config` adds settings."""
        if sends:
            self.configure(**merged(self.sending_config(), {"signing": None}))
            self.operate("setup")
            self.proposed = list(self.config["signing"])
            for domain in self.domains:
                if not {domain, "*"} & set(self.proposed):
                    self.operate("key", "new", domain)
                elif domain != self.domain:  # a database cannot be listed
                    self.operate("key", "show", domain)
        inbound = merged(self.receiving_config(), {"inbound": {"domains": None}})
        self.configure(**merged(inbound if receives else {}, config or {}))
        self.operate("setup")
        self.start_daemons()

    def start_daemons(self):
        for daemon in self.daemons:
            daemon.launch()
        for daemon in self.daemons:
            daemon.wait_until_ready()

    def operate(self, *arguments):
        """Runs a command, publishes the records in what it prints, and returns that."""
        self.publish_records(printed := self.cli(*arguments).stdout)
        self.files.backdate()
        self.config = tomllib.loads(self.config_file.read_text())
        return printed

    # Accounts

    def add_domain(self, domain, users=()):
        """Hosts another domain. It gets a DKIM key, but no IDMX key."""
        self._add_domain_records(domain)
        self.lab.dns.publish()
        self.add_mailbox(*(f"{user}@{domain}" for user in users))

    def add_mailbox(self, *addresses):
        self.mailboxes += addresses
        self.accounts_changed()

    def add_alias(self, address, *destinations):
        """With a destination elsewhere, this is a forward."""
        assert self.has_aliases
        self.aliases[address] = destinations
        self.accounts_changed()

    def accounts_changed(self):
        self._apply_accounts()
        # It reads some tables once, and remembers answers from the others.
        self.reload_postfix()

    def _ended_by_reload(self):
        """Amavis keeps its idle sessions with port 10025, and so their old processes."""
        return [pid for pid in self.process_ids() if b":10025\0" not in command_line(pid)]

    def _apply_accounts(self):
        self.write_tables()
        self.run_programs()
        self.programs.wait()

    def _add_domain_records(self, domain):
        self.domains.append(domain)
        self.lab.dns.set(domain, "MX", f"10 {self.hostname}.", publish=False)
        self.lab.dns.set(domain, "A", self.address, publish=False)
        add_key_record(self.lab, domain)

    # Mail

    def send(self, to, body=b"Hello.\r\n", headers=b"", sender=None, by="login", **options):
        """Returns the tag. `by` is "login", "sendmail", "stranger", or "submit" from localhost."""
        if sender is None:
            sender = f"sam@{self.lab.outside.domain}" if by == "stranger" else self.user
        return super().send(to, body, headers, sender, by, **options)

    def login(self, to, message, sender, user=None, port=587, **options):
        """Submits from outside `mynetworks`. `user` is the login, if that is not the sender."""
        session = {"source": OUTSIDE, "port": port, "tls": True, "user": user or sender}
        return self.submit(to, message, sender, **session | options)

    def stranger(self, to, message, sender, client=None, retry=True, **options):
        """Delivers to port 25 from the address `client`, and tries again after a 4xx reply."""
        client = client or self.lab.outside.address
        session = {"source": client, "tls": True, "helo": socket.getfqdn(client)} | options
        attempt = functools.partial(self.submit, to, message, sender, **session)

        def unless_deferred():
            try:
                return attempt()
            except (smtplib.SMTPResponseException, smtplib.SMTPRecipientsRefused) as error:
                if refusal(error)[0] >= 500:
                    raise
            time.sleep(0.3)  # stay under the stack's rate limits
            return None

        return wait_for(unless_deferred, "the deferrals to end") if retry else attempt()

    def smtp(self, source="127.0.0.1", port=25, helo="client.test", tls=False, user=None):
        trust = ssl.create_default_context(cafile=self.lab.ca.certificate)
        connect = functools.partial(smtplib.SMTP_SSL, context=trust)
        with contextlib.ExitStack() as on_failure:
            client = (connect if port == 465 else smtplib.SMTP)(
                self.hostname, port, helo, timeout=60, source_address=(source, 0)
            )
            on_failure.callback(client.close)
            if tls and port != 465:
                client.starttls(context=trust)
            if user:
                client.login(user, PASSWORD)
            on_failure.pop_all()
        return client

    def mailbox(self, address, tag=""):
        """The mail in one of Dovecot's mailboxes that holds `tag`."""
        paths = sorted(self.maildir.glob(f"{address}/new/*"))
        return [mail for path in paths if tag.encode() in (mail := Mail(path.read_bytes())).raw]

    def mail(self, tag=""):
        return self.mailbox("*", tag)

"""A real Postfix instance, from Debian's own master.cf and so chrooted."""

import json
import os
import shutil
import signal
import smtplib
import subprocess
import time
from pathlib import Path

from tests.lab.mail import Mail, compose, new_tag
from tests.lab.namespace import run
from tests.lab.opendkim import listens
from tests.lab.process import Process, children_of, is_busy, kill_group
from tests.lab.waiting import wait_for

USERS = ("alice", "bob", "carol", "dave", "archive", "postmaster")
MAILBOX_OWNER = 65534
_QUEUES = "active bounce corrupt defer deferred flush hold incoming private saved trace"
_MAIL_QUEUES = ("maildrop", "incoming", "active", "deferred", "hold")


class PostfixServer:
    def __init__(self, directory, domain, address, certificate, catch_all):
        self.directory = directory
        self.domain = domain
        self.address = address
        self.hostname = f"mx.{domain}"
        self.config_dir = directory / "postfix"
        self.queue_dir = directory / "queue"
        self.maildir = directory / "mail"
        self.maillog = directory / "maillog"
        self._make_directories()
        shutil.copy("/usr/share/postfix/master.cf.dist", self.config_dir / "master.cf")
        known = ",".join(f"{user}@{domain}=box/" for user in USERS)
        settings = {
            "compatibility_level": "3.6",
            "queue_directory": self.queue_dir,
            "data_directory": directory / "data",
            "maillog_file": self.maillog,
            "maillog_file_prefixes": directory,
            "myhostname": self.hostname,
            "myorigin": domain,
            "mydestination": "",
            "mynetworks": "127.0.0.0/8",
            "inet_interfaces": address,
            "inet_protocols": "all",
            "alias_maps": "",
            "alias_database": "",
            "biff": "no",
            "virtual_mailbox_domains": "static:all" if catch_all else domain,
            "virtual_mailbox_maps": "static:box/" if catch_all else f"inline:{{{known}}}",
            "virtual_mailbox_base": self.maildir,
            "virtual_uid_maps": f"static:{MAILBOX_OWNER}",
            "virtual_gid_maps": f"static:{MAILBOX_OWNER}",
            "smtpd_tls_security_level": "may",
            "smtpd_tls_cert_file": certificate[0],
            "smtpd_tls_key_file": certificate[1],
            "smtp_tls_security_level": "may",
            "in_flow_delay": "0",
        }
        (self.config_dir / "main.cf").write_text(
            "".join(f"{k} = {v}\n" for k, v in settings.items())
        )
        self._age_main_cf()
        self._master = None
        self._read = {}

    def _make_directories(self):
        for path in (self.config_dir, self.queue_dir / "pid", self.queue_dir / "etc"):
            path.mkdir(parents=True)
        owned = [(self.queue_dir / name, "postfix", 0o700) for name in _QUEUES.split()]
        owned += [(self.directory / "data", "postfix", 0o700)]
        owned += [(self.queue_dir / "maildrop", "postdrop", 0o1730)]
        owned += [(self.queue_dir / "public", "postdrop", 0o2710)]
        for path, group, mode in owned:
            path.mkdir()
            shutil.chown(path, "postfix", group)
            path.chmod(mode)
        self.maildir.mkdir()
        os.chown(self.maildir, MAILBOX_OWNER, MAILBOX_OWNER)
        for name in ("resolv.conf", "hosts", "services"):
            shutil.copy(Path("/etc") / name, self.queue_dir / "etc")

    def _age_main_cf(self):
        """Postfix's programs wait until main.cf is two seconds old."""
        os.utime(self.config_dir / "main.cf", (time.time() - 3,) * 2)

    def tool(self, name, *arguments, **options):
        """Runs one of Postfix's commands on this instance."""
        return run(name, "-c", self.config_dir, *arguments, **options)

    def postconf(self, *arguments, **parameters):
        """Edits main.cf by keyword, or runs postconf with `arguments`. Does not reload."""
        edits = ["-e", *(f"{name}={value}" for name, value in parameters.items())]
        main_cf = self.config_dir / "main.cf"
        written = main_cf.stat().st_mtime_ns
        output = self.tool("postconf", *(arguments or edits))
        if main_cf.stat().st_mtime_ns != written:  # the milter would take a new time for an edit
            self._age_main_cf()
        return output.strip()

    def table(self, name, text, kind="lmdb"):
        """Writes a lookup table and returns its name for main.cf."""
        path = self.config_dir / name
        path.write_text(text + "\n")
        if kind in ("lmdb", "hash"):
            self.tool("postmap", f"{kind}:{path}")
        return f"{kind}:{path}"

    def start_postfix(self):
        master = Path(self.postconf("-h", "daemon_directory")) / "master"
        self._master = Process([master, "-c", self.config_dir], self.directory / "master.output")
        started = self.log().count("daemon started")
        self._master.launch()
        self._master.wait_until(
            lambda: self.log().count("daemon started") > started and listens(self.address, 25)
        )

    def stop_postfix(self):
        """Also ends master's children, which could keep its ports and sessions for a moment."""
        if self._master and self._master.running:
            self._master.stop()
            wait_for(lambda: not kill_group(self._master.pid), "Postfix's processes to end")

    def reload_postfix(self):
        """Returns once no process with the old settings is left."""
        old = self._ended_by_reload()
        self.begin_reload()
        wait_for(lambda: not set(old) & set(self.process_ids()), "old processes to end")

    def _ended_by_reload(self):
        return self.process_ids()

    def begin_reload(self):
        """Master logs a reload before it acts, so old processes may still take clients."""
        reloads = self.log().count("reload --")
        self._master.signal(signal.SIGHUP)
        wait_for(lambda: self.log().count("reload --") > reloads, "Postfix to reload")

    def process_ids(self):
        """Those of master's children."""
        return children_of(self._master.pid)

    def log(self):
        """All that has been logged so far. A line can lag behind the deed that it tells of."""
        wait_for(self._log_is_written, "postlogd to catch up")
        return self.maillog.read_text(errors="replace") if self.maillog.exists() else ""

    def _log_is_written(self):
        """An unread line keeps postlogd awake, or master, which starts it."""
        if not (self._master and self._master.running):
            return True
        return not is_busy(self._master.pid, "master") and not any(
            is_busy(pid, "master", "postlogd") for pid in self.process_ids()
        )

    def log_lines(self, *words):
        return [line for line in self.log().splitlines() if all(word in line for word in words)]

    def wait_for_log(self, *words, timeout=30):
        return wait_for(lambda: self.log_lines(*words), f"a log line with {words}", timeout)[-1]

    def smtp(self, source="127.0.0.1", port=25):
        """A session from a trusted address, unless `source` says otherwise."""
        return smtplib.SMTP(self.address, port, "client.test", 120, (source, 0))

    def submit(self, to, message, sender=None, mail_options=(), rcpt_options=(), **session):
        """Submits by SMTP and returns the queue ID. A refusal raises smtplib's error."""
        with self.smtp(**session) as client:
            client.ehlo()
            sender = f"alice@{self.domain}" if sender is None else sender
            client.command_encoding = "utf-8"
            code, text = client.docmd(" ".join([f"MAIL FROM:<{sender}>", *mail_options]))
            if code != 250:
                raise smtplib.SMTPSenderRefused(code, text, sender)
            for recipient in [to] if isinstance(to, str) else to:
                code, text = client.docmd(" ".join([f"RCPT TO:<{recipient}>", *rcpt_options]))
                if code != 250:
                    raise smtplib.SMTPRecipientsRefused({recipient: (code, text)})
            code, text = client.data(message)
            if code != 250:
                raise smtplib.SMTPDataError(code, text)
            return text.split()[-1].decode()

    def sendmail(self, to, message, sender=None, options=()):
        sender = f"alice@{self.domain}" if sender is None else sender
        recipients = [to] if isinstance(to, str) else to
        command = ["sendmail", "-C", self.config_dir, "-i", "-f", sender or "<>", *options]
        run(*command, "--", *recipients, input=message.replace(b"\r\n", b"\n"))

    def requeue(self, *which):
        """`postsuper -r`, without the wait for pickup's next round."""
        self.tool("postsuper", "-r", *which)
        # On a busy machine postkick can report a failure although pickup has woken.
        subprocess.run(["postkick", "-c", self.config_dir, "public", "pickup", "W"])

    def send(self, to, body=b"Hello.\r\n", headers=b"", sender=None, by="submit", **options):
        """Composes a message, hands it to `submit` or `sendmail`, and returns its tag."""
        tag = new_tag()
        sender = f"alice@{self.domain}" if sender is None else sender
        getattr(self, by)(to, compose(sender, tag, body, headers), sender, **options)
        return tag

    def mail(self, tag=""):
        """All delivered mail that holds `tag`, whoever it is for."""
        for path in sorted((self.maildir / "box" / "new").glob("*")):
            if path not in self._read:
                self._read[path] = Mail(path.read_bytes())
        return [mail for mail in self._read.values() if tag.encode() in mail.raw[:65536]]

    def wait_for_mail(self, tag, count=1, timeout=30):
        wait_for(
            lambda: len(self.mail(tag)) >= count, f"{count} of {tag} at {self.domain}", timeout
        )
        return self.mail(tag)

    def queue(self):
        return [json.loads(line) for line in self.tool("postqueue", "-j").splitlines()]

    def wait_for_deferral(self, recipient, words=""):
        """The queue entry, once `recipient` is deferred with a reason that holds `words`."""

        def deferred():
            for entry in self.queue():
                for to in entry["recipients"] if entry["queue_name"] == "deferred" else ():
                    if to["address"] == recipient and words in to.get("delay_reason", ""):
                        return entry | {"reason": to["delay_reason"]}
            return None

        return wait_for(deferred, f"{recipient} to be deferred with '{words}'")

    def queue_length(self, queues=_MAIL_QUEUES):
        walks = (os.walk(self.queue_dir / name) for name in queues)
        return sum(len(files) for walk in walks for _, _, files in walk)

    def queue_is_empty(self):
        return not (self.queue_length() or self.queue_length(_MAIL_QUEUES[::-1]))

    def drain(self, timeout=30):
        wait_for(self.queue_is_empty, f"the queue of {self.domain} to empty", timeout)

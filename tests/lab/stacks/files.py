"""Writes a profile's main.cf, master.cf and tables."""

import os
import re
import shutil
import textwrap
import time

from tests.lab.nameserver import BLOCKLIST

# The services that every Postfix has. CHROOT stands for the profile's choice.
_STANDARD = """
pickup      unix  n - CHROOT 60    1 pickup
cleanup     unix  n - CHROOT -     0 cleanup
qmgr        unix  n - n      300   1 qmgr
tlsmgr      unix  - - CHROOT 1000? 1 tlsmgr
rewrite     unix  - - CHROOT -     - trivial-rewrite
bounce      unix  - - CHROOT -     0 bounce
defer       unix  - - CHROOT -     0 bounce
trace       unix  - - CHROOT -     0 bounce
verify      unix  - - CHROOT -     1 verify
flush       unix  n - CHROOT 1000? 0 flush
proxymap    unix  - - n      -     - proxymap
proxywrite  unix  - - n      -     1 proxymap
smtp        unix  - - CHROOT -     - smtp
relay       unix  - - CHROOT -     - smtp
showq       unix  n - CHROOT -     - showq
error       unix  - - CHROOT -     - error
retry       unix  - - CHROOT -     - error
discard     unix  - - CHROOT -     - discard
local       unix  - n n      -     - local
virtual     unix  - n n      -     - virtual
lmtp        unix  - - CHROOT -     - lmtp
anvil       unix  - - CHROOT -     1 anvil
scache      unix  - - CHROOT -     1 scache
postlog     unix-dgram n - n -     1 postlogd
"""

# Where every profile departs from its stack: it shares a machine, and tests cannot wait.
_LAB_SETTINGS = """
queue_directory = <queue>
data_directory = <home>/data
mail_spool_directory = <home>/mail
maillog_file = <home>/maillog
maillog_file_prefixes = <home>
inet_interfaces = <address>, <lo>
smtp_bind_address = <public_address>
smtp_tls_CAfile = <ca>
smtpd_tls_cert_file = <certificate>
smtpd_tls_key_file = <private_key>
# Its timer counts whole seconds, so 1s can end before a blocklist has answered.
postscreen_greet_wait = 2s
address_verify_poll_delay = 1s
"""


def standard_services(chroot, without=()):
    lines = _STANDARD.replace("CHROOT", chroot).strip().splitlines()
    return "".join(f"{line}\n" for line in lines if line.split()[0] not in without)


def postscreen_services(chroot, *smtpd_options):
    return (
        f"smtp      inet  n - {chroot} - 1 postscreen\n"
        f"dnsblog   unix  - - {chroot} - 0 dnsblog\n"
        f"tlsproxy  unix  - - {chroot} - 0 tlsproxy\n"
        f"smtpd     pass  - - {chroot} - - smtpd\n"
    ) + "".join(f"  -o {option}\n" for option in smtpd_options)


class PostfixFiles:
    def __init__(self, stack):
        self._stack = stack
        self.main_cf = stack.config_dir / "main.cf"
        self.master_cf = stack.config_dir / "master.cf"
        self.words = {
            "blocklist": BLOCKLIST,
            "domain": stack.domain,
            "host": stack.hostname,
            "address": stack.address,
            "public_address": stack.address,
            "lo": stack.loopback,
            "home": stack.directory,
            "etc": stack.config_dir,
            "queue": stack.queue_dir,
            "ca": stack.lab.ca.certificate,
            "certificate": stack.certificate[0],
            "private_key": stack.certificate[1],
        }

    def fill(self, text):
        """Replaces each <word>. Postfix, SQL and Perl have taken $, % and braces."""
        text = textwrap.dedent(text).lstrip("\n")
        return re.sub(r"<([a-z_]+)>", lambda word: str(self.words[word[1]]), text)

    def main_text(self):
        return self.fill(_LAB_SETTINGS + self._stack.MAIN)

    def write(self):
        self.main_cf.write_text(self.main_text())
        self.master_cf.write_text(self.fill(self._stack.MASTER))
        self.backdate()

    def backdate(self):
        """Postfix's programs wait until main.cf is two seconds old."""
        os.utime(self.main_cf, (time.time() - 3,) * 2)

    def table(self, name, text="", secret=False):
        """Writes a file beside main.cf. Only root and Postfix's group read a secret one."""
        path = self._stack.config_dir / name
        path.parent.mkdir(exist_ok=True)
        text = self.fill(text)
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
            os.utime(path, (time.time() - 3,) * 2)  # texthash: waits as main.cf does
        if secret:
            shutil.chown(path, "root", "postfix")
            path.chmod(0o640)
        return path

    def local_aliases(self):
        if not (self._stack.config_dir / "aliases.db").exists():
            self._stack.tool("postalias", f"hash:{self.table('aliases', 'postmaster: root')}")

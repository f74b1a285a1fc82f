"""Dovecot, for logins and delivery. Its master runs as root and its workers do not."""

import time

PASSWORD = "lab-password"
# For pipe(8). A stack's own line adds the arguments that name the recipient.
DELIVER = "/usr/lib/dovecot/dovecot-lda -c <home>/dovecot.conf -f ${sender}"

_SETTINGS = """
base_dir = <home>/dovecot
state_dir = <home>/dovecot
log_path = /dev/stderr
hostname = <host>
postmaster_address = postmaster@<domain>
protocols = lmtp
listen = <lo>
ssl = no
disable_plaintext_auth = no
auth_mechanisms = plain login
mail_location = maildir:~
mail_fsync = never
lda_mailbox_autocreate = yes
passdb {
  driver = passwd-file
  args = <home>/dovecot.users
}
userdb {
  driver = passwd-file
  args = <home>/dovecot.users
  default_fields = uid=vmail gid=vmail home=<home>/mail/%Lu
}
service auth {
  unix_listener <queue>/private/auth {
    user = postfix
  }
  unix_listener auth-userdb {
    user = vmail
  }
  inet_listener {
    port = 10101
  }
}
service lmtp {
  user = vmail
  unix_listener <queue>/private/dovecot-lmtp {
    user = postfix
  }
  inet_listener {
    port = 2525
  }
}
service stats {
  unix_listener stats-writer {
    mode = 0666
  }
}
"""


def run_dovecot(stack):
    """SASL is at private/auth and port 10101, LMTP at private/dovecot-lmtp and port 2525."""
    users = stack.directory / "dovecot.users"
    text = "".join(f"{mailbox}:{{PLAIN}}{PASSWORD}::::::\n" for mailbox in stack.mailboxes)
    changed = users.exists() and users.read_text() != text
    users.write_text(text)
    if changed:
        time.sleep(1)  # Dovecot looks at the file once a second
    stack.programs.run("dovecot", "root", "dovecot -F -c <home>/dovecot.conf", 2525, _SETTINGS)

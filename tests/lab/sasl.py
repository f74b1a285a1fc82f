"""Cyrus SASL for a lab host, and a client that logs in."""

import ssl

from tests.lab.lab import OUTSIDE
from tests.lab.mail import compose, new_tag
from tests.lab.namespace import run

_PASSWORD = "lab password"


def add_login(host):
    """Lets alice log in wherever a service enables SASL."""
    database = host.queue_dir / "etc" / "sasldb2"  # inside the chroot
    create = ("saslpasswd2", "-c", "-p", "-f", database, "-u", host.domain, "alice")
    run(*create, input=_PASSWORD.encode())
    database.chmod(0o644)
    directory = host.config_dir / "sasl"
    directory.mkdir()
    (directory / "smtpd.conf").write_text(
        "pwcheck_method: auxprop\nauxprop_plugin: sasldb\nmech_list: PLAIN\n"
    )
    host.postconf(cyrus_sasl_config_path=directory)


def send_logged_in(host, to, port=587, tag=None, message=None):
    """Submits from outside `mynetworks`, and returns the tag."""
    tag, sender = tag or new_tag(), f"alice@{host.domain}"
    trust = ssl.create_default_context(cafile=host.lab.ca.certificate)
    trust.check_hostname = False
    with host.smtp(OUTSIDE, port) as client:
        client.starttls(context=trust)
        client.login(sender, _PASSWORD)
        assert not client.sendmail(sender, to, message or compose(sender, tag))
    return tag

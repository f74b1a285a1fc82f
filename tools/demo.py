"""`make demo`: real mail between three domains, with the real log lines and headers."""

import contextlib
import ipaddress
import re
import shutil
import smtplib
import textwrap

from tests.lab import Lab, compose, new_tag
from tests.lab.nameserver import BLOCKLIST

# The draft's minutes and hours, shortened to seconds.
QUICK = {"first_retry": "2s", "fallback_window": "5s"}


def heading(text):
    print(f"\n{text}\n{'-' * len(text)}")


def show(label, text):
    wrapped = textwrap.wrap(text, 100, break_on_hyphens=False, break_long_words=False)
    print(f"  {label:16}" + f"\n{'':20}".join(wrapped))


def show_log(host, queue_id):
    """Each line that says what became of a recipient, without its date and timings."""
    for line in host.log_lines(queue_id, "status="):
        program, _, text = line.split(None, 4)[4].partition(": ")
        text = re.sub(r" delays?=[^,]+,", "", text)
        show(f"{host.domain} log", f"{program.partition('[')[0]}: {text}")


def send(sender, to):
    tag = new_tag()
    return tag, sender.submit(to, compose(f"alice@{sender.domain}", tag))


def arrival(sender, receiver, tag, queue_id, by_idmx):
    [mail] = receiver.wait_for_mail(tag)
    assert mail.by_idmx == by_idmx
    sender.wait_for_log(queue_id, "status=sent")
    show_log(sender, queue_id)
    trace = [f"Authentication-Results: {value}" for value in mail.fields("Authentication-Results")]
    trace += [f"Received: {value}" for value in mail.fields("Received")[by_idmx:][:1]]
    for field in trace:
        show("in the mailbox", field)


def refusal(host, to, **options):
    """What its SMTP server says to a message that it must not take."""
    try:
        host.send(to, **options)
    except smtplib.SMTPRecipientsRefused as error:
        code, text = error.recipients[to]
    except smtplib.SMTPDataError as error:
        code, text = error.smtp_code, error.smtp_error
    else:
        raise AssertionError(f"mail for {to} was not refused")
    return f"{code} {text.decode()}"


@contextlib.contextmanager
def blocklisted(address, at):
    """An smtpd remembers what a blocklist said, so Postfix is reloaded."""
    name = ipaddress.ip_address(address).reverse_pointer.replace("in-addr.arpa", BLOCKLIST)
    at.lab.dns.set(name, "A", "127.0.0.2")
    at.reload_postfix()
    yield
    at.lab.dns.set(name, "A")
    at.reload_postfix()


def remove_product(host):
    """Postfix keeps our wiring, and is not even reloaded."""
    for daemon in host.daemons:
        daemon.kill()
    directories = [host.state_dir, *host.queue_dir.glob("idmx*")]
    for directory in directories:
        shutil.rmtree(directory)
    killed = ", ".join(daemon.command[-1] for daemon in host.daemons)
    deleted = " and ".join(f"{path.relative_to(host.directory)}/" for path in directories)
    show(host.domain, f"killed {killed}; deleted {deleted}")


def main():
    print("Starting three Postfix servers, DNS and a CA in a private network ...")
    with Lab() as lab:
        a = lab.host("a.test", sends=True, dkim=True, config={"testing": QUICK})
        b = lab.host(
            "b.test",
            receives=True,
            main={"smtpd_client_restrictions": f"reject_rbl_client {BLOCKLIST}"},
        )
        legacy = lab.host("old.test")
        print("a.test sends IDMX, b.test receives it, and old.test knows only SMTP.")
        print("Waits are shortened: a real milter delivers directly once a route is 30 s old.")

        heading("1. The first message to b.test finds its SVCB record and goes over IDMX")
        arrival(a, b, *send(a, "bob@b.test"), by_idmx=True)

        heading("2. Mail to old.test goes by SMTP, as it always did")
        arrival(a, legacy, *send(a, "carol@old.test"), by_idmx=False)

        heading("3. An unknown user is refused when the author presses Send")
        show("mail client", refusal(a, "nobody@b.test"))

        heading("4. While b.test's bridge is down, mail waits in Postfix's queue and is retried")
        a.configure(testing={"fallback_window": "1h"})
        b.bridge.stop()
        message = send(a, "carol@b.test")
        a.wait_for_deferral("carol@b.test")
        b.bridge.start()
        arrival(a, b, *message, by_idmx=True)

        heading("5. If it stays down for the fallback window (2 hours; here 5 s), SMTP takes over")
        a.configure(testing=QUICK)
        b.bridge.stop()
        arrival(a, b, *send(a, "dave@b.test"), by_idmx=False)

        heading("6. `postfix-idmx trace dave@b.test` tells what became of that message")
        print(textwrap.indent(a.cli("trace", "dave@b.test").stdout, "  "), end="")

        heading("7. A blocklisted address is refused over SMTP, and gets through by its signature")
        b.bridge.start()
        with blocklisted(a.address, at=b):
            show("over SMTP", refusal(b, "bob@b.test", sender="alice@a.test", source=a.address))
            show("over IDMX", refusal(a, "bob@b.test"))
            show("b.test sets", 'inbound.trust = ["a.test"]')
            assert b.configure(inbound={"trust": ["a.test"]})
            arrival(a, b, *send(a, "bob@b.test"), by_idmx=True)

        heading("8. With all of our daemons killed and their files deleted, mail goes by SMTP")
        for host in (a, b):
            remove_product(host)
        arrival(a, b, *send(a, "postmaster@b.test"), by_idmx=False)
        arrival(b, a, *send(b, "bob@a.test"), by_idmx=False)
    print("\nThe lab is gone; nothing is left running.")


if __name__ == "__main__":
    main()

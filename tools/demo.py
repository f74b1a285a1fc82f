"""`make demo`: real mail between three domains, with the real log lines and headers."""

import re
import shutil
import smtplib
import textwrap

from tests.lab import Lab, compose, new_tag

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
        b = lab.host("b.test", receives=True)
        legacy = lab.host("old.test")
        print("a.test sends IDMX, b.test receives it, and old.test knows only SMTP.")
        print("Waits are shortened: a real milter delivers directly once a route is 30 s old.")

        heading("1. The first message to b.test finds its SVCB record and goes over IDMX")
        arrival(a, b, *send(a, "bob@b.test"), by_idmx=True)

        heading("2. Mail to old.test goes by SMTP, as it always did")
        arrival(a, legacy, *send(a, "carol@old.test"), by_idmx=False)

        heading("3. An unknown user is refused when the author presses Send")
        try:
            send(a, "nobody@b.test")
        except smtplib.SMTPDataError as refusal:
            show("mail client", f"{refusal.smtp_code} {refusal.smtp_error.decode()}")
        else:
            raise AssertionError("the unknown user was not refused")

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

        heading("6. With all of our daemons killed and their files deleted, mail goes by SMTP")
        b.bridge.start()
        for host in (a, b):
            remove_product(host)
        arrival(a, b, *send(a, "postmaster@b.test"), by_idmx=False)
        arrival(b, a, *send(b, "bob@a.test"), by_idmx=False)
    print("\nThe lab is gone; nothing is left running.")


if __name__ == "__main__":
    main()

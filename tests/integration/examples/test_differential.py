"""The same messages go through each example without the product and with it."""

import base64
import random
import re
from collections import Counter

import pytest

from tests.lab import OUTSIDE, answers, postsrsd
from tests.lab.examples import NAMES, Example
from tests.lab.filters import start_smtp_filter
from tests.lab.opendkim import dkim_verifies, listens, start_opendkim
from tests.lab.process import Process
from tests.lab.sasl import add_login, send_logged_in

# Both take IDMX; old.test advertises it and makes mail fall back; plain.test has only SMTP.
PARTNER, OTHER = "partner.test", "other.test"
TRACE = re.compile(rb"(?i)received:|authentication-results:[^\0]*idmx=|dkim-signature:")
ATTACHMENT = base64.encodebytes(random.Random(1).randbytes(70_000)).replace(b"\n", b"\r\n")
CONTENTS = {
    "text": "Content-Type: text/plain; charset=utf-8\r\nContent-Transfer-Encoding: 8bit\r\n"
    "\r\nGrüße\r\n.\r\n..\r\n.hidden\r\nFrom here on \t\r\n\r\n\r\n".encode(),
    "only a head": b"Bcc: x@plain.test\r\nX-Fold: a\r\n\tb\r\nX-Tight:c\r\nX-Empty:\r\n\r\n",
    "attachment": b'MIME-Version: 1.0\r\nContent-Type: multipart/mixed; boundary="b"\r\n\r\n--b\r\n'
    b"Content-Transfer-Encoding: base64\r\n\r\n" + ATTACHMENT + b"--b--\r\n",
}


class World:
    def __init__(self, lab):
        self.plain = lab.host("plain.test", catch_all=True)
        self.relay = lab.host("relay.test", main={"mynetworks": lab.NETWORKS[0]})
        lab.receiver("old.test", mx=self.plain, capabilities=answers.capabilities(versions=["v0"]))
        self.partner = lab.host(
            PARTNER,
            sends=True,
            receives=True,
            main={
                "virtual_mailbox_domains": f"{PARTNER} {OTHER}",
                "virtual_mailbox_maps": "regexp:{{!/^nobody/ box/}}",
            },
            config={"inbound": {"domains": [PARTNER, OTHER]}},
        )
        lab.dns.set(OTHER, "MX", f"10 {self.partner.hostname}.")

    def arrivals(self, host):
        """Takes all mail out of the mailboxes, once none is on its way."""
        hosts = [host, self.relay, self.plain, self.partner]
        for each in hosts * 3:  # a forward or a bounce can pass through a queue again
            each.drain()
        mail = [mail for each in hosts for mail in each.mail()]
        for each in hosts:
            for path in each._read:
                path.unlink()
            each._read.clear()
        return mail


@pytest.fixture(scope="module")
def world(lab):
    return World(lab)


def message(name, sender, content=b"\r\nHello.\r\n"):
    return (
        f"From: {sender}\r\nTo: undisclosed-recipients:;\r\nSubject: {name}\r\n"
        f"Date: Thu, 1 Jan 2026 00:00:00 +0000\r\n"
        f"Message-ID: <{name.replace(' ', '.')}@lab.test>\r\n"
    ).encode() + content


def send_all(world, example):
    host, partner = example.host, world.partner
    alice, bob, dave = f"alice@{host.domain}", f"bob@{host.domain}", f"dave@{PARTNER}"
    mixed = [f"bob@{domain}" for domain in (PARTNER, OTHER, "old.test", "plain.test", host.domain)]
    for name, content in CONTENTS.items():
        host.submit(mixed, message(name, alice, content), mail_options=["BODY=8BITMIME"])
        partner.submit([alice, bob], message(f"inbound {name}", dave, content))
    host.sendmail(mixed, message("sendmail", alice))
    host.submit(mixed[0], message("null sender", alice), sender="")
    host.submit(mixed[0], message("foreign sender", alice), sender="someone@plain.test")
    host.submit(mixed[0], message("long sender", alice), sender=f"{'v' * 100}@{host.domain}")
    host.submit(mixed[0], message("report", alice), rcpt_options=["NOTIFY=SUCCESS"])
    host.submit([dave, dave.title(), f'"a b"@{PARTNER}'], message("spellings", alice))
    host.submit([dave, f"nobody@{PARTNER}"], message("bounce", alice))
    host.submit(bob, message("stranger", "x@plain.test"), "x@plain.test", source=OUTSIDE)
    if example.name == "opendkim-submission":
        send_logged_in(host, mixed, message=message("logged in", alice))
    if example.name == "virtual-postsrsd":
        team = f"team@alias.{host.domain}"
        host.submit([team, dave], message("alias", team), sender=team)
        host.submit(team, message("forward", "x@plain.test"), "x@plain.test", source=OUTSIDE)
        partner.submit(team, message("inbound forward", dave))


def essence(mail):
    """All but the trace fields. A report is worded by whoever makes it, so only its facts count."""
    if mail.report:
        facts = ((block["Final-Recipient"], block["Status"]) for block in mail.report)
        return mail.recipient, *facts
    head = re.sub(rb"SRS0=[^=]+=[^=]+=", b"SRS0=", mail.head)  # both change at midnight
    head = re.sub(rb"(?m)^X-IDMX-Outside: \w+\n", b"", head)  # the README names it
    fields = tuple(field for field in re.split(rb"\n(?![ \t])", head) if not TRACE.match(field))
    signed = bool(mail.fields("DKIM-Signature")) and dkim_verifies(mail)
    return mail.recipient, fields, signed, mail.body


def prepare(lab, world, name):
    """A host with the programs that the example takes for granted."""
    host = lab.host(f"{name}.test", start=False)
    names = {
        "relay.example.net": world.relay.hostname,
        "example.net": PARTNER,
        "example.com": f"alias.{host.domain}",
    }
    if name == "opendkim-submission":
        add_login(host)
        names["inet:127.0.0.1:8891"] = start_opendkim(
            lab, host.directory, host.domain, host.address
        )
    if name == "content-filter":
        start_smtp_filter(lab)
    if name == "virtual-postsrsd":
        maps = "socketmap:unix:srs:forward", "socketmap:unix:srs:reverse"
        names.update(zip(maps, postsrsd.tables(), strict=True))
    example = Example(name, host, names)
    if name == "virtual-postsrsd":
        lab.dns.set(names["example.com"], "MX", f"10 {host.hostname}.", publish=False)
        host.table("virtual", example.read(f"{name}/virtual"))
        command = postsrsd.command(host.directory, host.domain, names["example.com"])
        server = Process(command, host.directory / "postsrsd.output")
        lab.on_exit(server.stop)
        server.launch()
        server.wait_until(lambda: listens("127.0.0.1", postsrsd.PORT))
    return example


def switch_on(world, example):
    """The steps of postfix-examples/README.md."""
    host = example.host
    example.install_config()
    records = host.cli("setup", "--no-wiring").stdout
    example.install_postfix_files(product=True)
    host.reload_postfix()
    for daemon in host.daemons:
        daemon.launch()
    host.publish_records(records)
    for daemon in host.daemons:
        daemon.wait_until_ready()
    if inbound := host.config.get("inbound"):
        world.partner.cli("discover", *inbound["domains"])
        world.partner.reload_postfix()  # which remembers the transport of each address


@pytest.mark.parametrize("name", NAMES)
def test_the_same_mail_arrives_with_and_without_the_product(lab, world, name):
    example = prepare(lab, world, name)
    host = example.host
    example.install_postfix_files(product=False)
    host.start(setup=False)
    send_all(world, example)
    before = world.arrivals(host)
    switch_on(world, example)
    send_all(world, example)
    after = world.arrivals(host)
    host.stop()

    assert len(before) > 30
    assert Counter(map(essence, after)) == Counter(map(essence, before))
    # Nor may it be the same because nothing went over IDMX, or because the example does nothing.
    expected = {"receive-only": set(), "pilot": {PARTNER}}.get(name, {PARTNER, OTHER})
    expected |= {host.domain} if "inbound" in host.config else set()
    usual = [mail for mail in after if mail.fields("Subject")[0].endswith("attachment")]
    assert {mail.recipient.partition("@")[2] for mail in usual if mail.by_idmx} == expected
    assert any(map(MARKS.get(name, bool), after))


MARKS = {
    "opendkim-submission": lambda mail: (
        mail.fields("Subject") == ["logged in"] and mail.by_idmx and dkim_verifies(mail)
    ),
    "content-filter": lambda mail: mail.by_idmx and mail.fields("X-Scanned") == ["yes"],
    "relayhost": lambda mail: b"from idmx-fallback" in mail.head and b"by mx.relay" in mail.head,
    "virtual-postsrsd": lambda mail: (
        mail.by_idmx and mail.fields("Return-Path")[0].startswith("<SRS0=")
    ),
}

"""Domains that take IDMX, and what becomes of a stack's mail to them."""

import smtplib

from tests.lab import answers, new_tag, wait_for
from tests.lab.mail import Mail
from tests.lab.stacks.stack import refusal

DIRECTLY, QUEUED, BY_SMTP = "by IDMX, directly", "by IDMX, from the queue", "by SMTP"


def _judge(recipients):
    unknown = ("rejected", "recipient_not_found")
    return [answers.result(to, *unknown * to.startswith("nobody")) for to in recipients]


class Peers:
    """By IDMX they know everybody but `nobody…`. Their MX is the lab's outside host."""

    def __init__(self, lab):
        self.lab = lab
        self.receiver = lab.receiver("own.test", answers.results(_judge), mx=lab.outside)
        self.own = "own.test"  # its endpoint is inside the domain
        self.hosted = self.new_domain()
        old = answers.capabilities(versions=["v0"])
        lab.receiver("old.test", mx=lab.outside, capabilities=old)
        self.old = "old.test"  # its mail always falls back

    def new_domain(self):
        """One whose endpoint is at a provider."""
        domain = f"{new_tag()}.test"
        self.lab.dns.set(domain, "MX", f"10 {self.lab.outside.hostname}.", publish=False)
        self.lab.dns.set(f"_idmx.{domain}", "SVCB", f"1 {self.receiver.name}.")
        return domain

    def address(self, domain=None, name="user"):
        """A new one, since Postfix remembers the transport of each."""
        return f"{name}-{new_tag()}@{domain or self.hosted}"

    def arrival(self, tag):
        """The request, or None if it came by SMTP, and the mail. For one recipient."""

        def copies():
            posted = [(post, as_mail(post)) for post in self.receiver.posts_of(tag)]
            return posted + [(None, mail) for mail in self.lab.outside.mail(tag)]

        [copy] = wait_for(copies, f"{tag} to arrive")
        return copy

    def route(self, tag):
        """Of mail for which no author waits."""
        return QUEUED if self.arrival(tag)[0] else BY_SMTP

    def route_of_submission(self, stack, **options):
        """Told by how the author learns of an unknown recipient."""
        try:
            tag = stack.send(self.address(name="nobody"), **options)
        except smtplib.SMTPDataError as error:
            code, text = refusal(error)
            assert (code, text[:5]) == (550, "5.1.1")
            return DIRECTLY
        if (route := self.route(tag)) == QUEUED:
            [bounce] = stack.wait_for_mail(tag)
            assert bounce.report[0]["Status"] == "5.1.1"
        return route


def as_mail(post):
    return Mail(bytes(post.message).replace(b"\r\n", b"\n"))


def signer_of(post):
    return post.headers["signature-input"].partition("._idmxkey.")[2].partition('"')[0]

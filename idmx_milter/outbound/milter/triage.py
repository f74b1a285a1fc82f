"""What the milter does with a submission at DATA. libmilter's threads decide it, without I/O."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

from idmx_milter.config.live import LiveConfig
from idmx_milter.config.model import Config
from idmx_milter.outbound.message.mail import Address
from idmx_milter.outbound.milter.ports import PortChecks
from idmx_milter.outbound.milter.submission import Submission, Target
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot, SnapshotWatcher
from idmx_milter.protocol.capabilities import RECIPIENTS_FLOOR
from idmx_milter.protocol.domain import Domain


@dataclass(frozen=True, slots=True)
class Verdict:
    unrouted: list[Target]  # those that Postfix means to send by SMTP
    look_up: set[Domain]
    collect: bool  # the milter may deliver it, and so needs its content
    reasons: Mapping[Domain, str]  # for SMTP; empty for a domain that is yet to be looked up


@dataclass(frozen=True, slots=True)
class Triage:
    """All that it reads is safe for any thread."""

    config: LiveConfig
    watcher: SnapshotWatcher
    routes: Container[Domain]
    why_not: Callable[[Domain, PostfixSnapshot], str]  # for a domain lately found without IDMX
    is_slow: Callable[[Domain], bool]
    ports: PortChecks

    def judge(self, submission: Submission, may_wait: bool) -> Verdict:
        """Postfix has accepted these recipients, so a stranger's are in our own domains."""
        config, postfix = self.config.current, self.watcher.snapshot
        outbound, routed, unrouted = config.outbound, set(), []
        for target in submission.targets:
            if not leaves_by_default(target, postfix, config):
                continue
            if target.domain and target.domain in self.routes:
                routed.add(target.domain)
            else:
                unrouted.append(target)
        is_current = bool(routed or unrouted) and postfix.is_current()
        reasons = {
            domain: outbound.rollout.exclusion(domain)
            or (self.why_not(domain, postfix) if is_current else "")
            for domain in {target.domain for target in unrouted if target.domain}
        }
        port = postfix, submission.server_port, outbound.direct_despite
        collect = (
            may_wait
            and outbound.direct
            and submission.client is not None
            and len(submission.targets) <= RECIPIENTS_FLOOR  # more may take several round trips
            and not all(map(self.is_slow, routed))
            and not (is_current and self.ports.is_held(*port))
            and _may_sign(submission, config)
        )
        return Verdict(unrouted, {d for d, why in reasons.items() if not why}, collect, reasons)


def leaves_by_default(target: Target, postfix: PostfixSnapshot, config: Config) -> bool:
    """Whether Postfix, which shows no smtpd our routes, has chosen one that IDMX may replace."""
    if target.domain in postfix.local_domains:
        return False
    if target.mailer is None:  # for `sendmail` mail it does not say
        return "." in (target.domain or "")
    # Other transports mean a route of the operator's, which only the override passes.
    return target.mailer == postfix.default_transport or (
        config.outbound.override_relayhost and target.mailer not in postfix.own_transports
    )


def _may_sign(submission: Submission, config: Config) -> bool:
    sender = submission.sender
    if not (sender.is_plain and sender.bare):
        return sender.is_plain
    mailbox = Address.parse(sender.bare).mailbox
    return mailbox is not None and mailbox.domain in config.signing

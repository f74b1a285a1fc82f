"""What the milter does with a submission at DATA. libmilter's threads decide it here, alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from idmx_milter.config.model import Config
from idmx_milter.outbound.message.mail import Address
from idmx_milter.outbound.milter.submission import Submission, Target
from idmx_milter.postfix.routing.address_tables import has_aliases
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.protocol.capabilities import RECIPIENTS_FLOOR
from idmx_milter.protocol.domain import Domain


@dataclass(frozen=True, slots=True)
class MilterSnapshot:
    """All that those threads may read. The event loop replaces it whole."""

    config: Config
    postfix: PostfixSnapshot
    without_idmx: Mapping[Domain, str] = field(default_factory=dict)  # lately, and why
    slow: frozenset[str] = frozenset()  # domains whose answer is not worth waiting for
    held_ports: frozenset[int | None] = frozenset()  # their mail must pass through the queue


@dataclass(frozen=True, slots=True)
class Triage:
    remote: list[Target]  # those that Postfix means to send by SMTP
    look_up: set[Domain]
    maybe_aliases: list[str]
    collect: bool  # the milter may deliver it, and so needs its content
    reasons: Mapping[Domain, str]  # for SMTP; empty for a domain that is yet to be looked up


def triage(submission: Submission, known: MilterSnapshot, may_wait: bool) -> Triage:
    """Postfix has accepted these recipients, so a stranger's are in our own domains."""
    config, rollout = known.config, known.config.outbound.rollout
    remote = [target for target in submission.targets if _is_remote(target, known)]
    domains = {target.domain for target in remote if target.domain}
    reasons = {d: rollout.exclusion(d) or known.without_idmx.get(d, "") for d in domains}
    look_up = {d for d, reason in reasons.items() if not reason}
    collect = (
        may_wait
        and config.outbound.direct
        and len(submission.targets) <= RECIPIENTS_FLOOR  # more may take several round trips
        and any(
            target.mailer == names.TRANSPORT and target.domain not in known.slow
            for target in submission.targets
        )
        and submission.server_port not in known.held_ports
        and _may_sign(submission, config)
    )
    # For `sendmail` mail, Postfix does not say which recipients are its own.
    leaving = (names.TRANSPORT, known.postfix.default_transport)
    own = [target.path.bare for target in submission.targets if target.mailer not in leaving]
    return Triage(remote, look_up, own if has_aliases(known.postfix) else [], collect, reasons)


def _is_remote(target: Target, known: MilterSnapshot) -> bool:
    postfix, mailer = known.postfix, target.mailer
    if mailer == names.TRANSPORT or target.domain in postfix.local_domains:
        return False
    if mailer is None:
        return "." in (target.domain or "")
    # Other transports mean a route of the operator's, which only the override passes.
    return mailer == postfix.default_transport or (
        known.config.outbound.override_relayhost and mailer not in postfix.own_transports
    )


def _may_sign(submission: Submission, config: Config) -> bool:
    sender = submission.sender
    if not (sender.is_plain and sender.bare):
        return sender.is_plain
    mailbox = Address.parse(sender.bare).mailbox
    return mailbox is not None and mailbox.domain in config.signing

"""Chooses the injector, and says whether Postfix is ready for it."""

from idmx_milter.config.model import Config, Inbound
from idmx_milter.inbound.inject.copies import LEAST_SIZE_LIMIT
from idmx_milter.inbound.inject.injection import Injector
from idmx_milter.inbound.inject.judge import Judge
from idmx_milter.inbound.inject.result_keeper import ResultKeeper
from idmx_milter.inbound.inject.sendmail import SendmailInjector, sendmail_problem
from idmx_milter.inbound.inject.smtpd import SmtpdInjector
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.values import Settings


def make_injector(
    config: Config, inbound: Inbound, settings: Settings, keeper: ResultKeeper
) -> Injector:
    postfix = Postfix(config.postfix_dir)
    judge = Judge(postfix, settings, inbound)
    if inbound.inject == "smtpd":
        return SmtpdInjector(judge, settings, keeper)
    return SendmailInjector(judge, postfix, settings, config.inbound_dir)


def postfix_problem(inbound: Inbound, settings: Settings) -> str | None:
    """Why the bridge does not start beside this Postfix, if it does not."""
    if settings.service(names.INBOUND_SMTPD) is None:
        return f"master.cf has no service {names.INBOUND_SMTPD}; run 'postfix-idmx setup'"
    if 0 < (limit := size_limit(settings)) < LEAST_SIZE_LIMIT:
        return (
            f"message_size_limit is {limit}, too low for the 25 MiB that IDMX requires;"
            " run 'postfix-idmx setup', and raise any -o message_size_limit of a cleanup service"
        )
    return sendmail_problem(settings) if inbound.inject == "sendmail" else None


def size_limit(settings: Settings) -> int:
    """The lowest on a message's way in; 0 if there is none."""
    smtpd = settings.seen_by(settings.service(names.INBOUND_SMTPD))
    cleanup = settings.seen_by(settings.service(smtpd["cleanup_service_name"]))
    limits = (int(seen["message_size_limit"] or 0) for seen in (settings, smtpd, cleanup))
    return min(filter(None, limits), default=0)

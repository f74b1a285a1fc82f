"""All that follows from config.toml and Postfix's settings. A change makes a new one."""

from idmx_milter.config.inbound import Inbound
from idmx_milter.config.model import Config
from idmx_milter.inbound.clients import Clients
from idmx_milter.inbound.injection import Injector
from idmx_milter.inbound.sendmail import SendmailInjector, sendmail_problem
from idmx_milter.inbound.smtpd import SmtpdInjector
from idmx_milter.postfix import names
from idmx_milter.postfix.instance import Postfix
from idmx_milter.postfix.settings import Settings
from idmx_milter.protocol.capabilities import MESSAGE_SIZE_FLOOR, Capabilities

# Of message_size_limit, this is left for trace headers and the queue file's own records.
_HEADROOM = 256 * 1024


class Site:
    def __init__(self, config: Config, inbound: Inbound, settings: Settings) -> None:
        postfix = Postfix(config.postfix_dir)
        self.inbound = inbound
        self.spool_directory = config.inbound_dir
        self.clients = Clients(postfix, settings)
        self.injector: Injector = (
            SmtpdInjector(settings)
            if inbound.inject == "smtpd"
            else SendmailInjector(postfix, settings, config.inbound_dir)
        )
        hosts = (authority.partition(":")[0] for authority in inbound.hostnames)
        self.authserv_ids = frozenset([*hosts, settings["myhostname"].lower()])
        largest = inbound.limits.spool_size // 2
        if limit := _size_limit(settings):
            largest = min(largest, limit - _HEADROOM)
        self.capabilities = Capabilities(
            max_message_size=max(largest, MESSAGE_SIZE_FLOOR),
            discovery_pin_max_age=inbound.pin_max_age,
            abuse_contact=inbound.abuse_contact,
        )


def postfix_problem(inbound: Inbound, settings: Settings) -> str | None:
    """Why the bridge does not start beside this Postfix, if it does not."""
    if settings.service(names.INBOUND_DOOR) is None:
        return f"master.cf has no service {names.INBOUND_DOOR}; run 'postfix-idmx setup'"
    if 0 < (limit := _size_limit(settings)) < MESSAGE_SIZE_FLOOR + _HEADROOM:
        return (
            f"message_size_limit is {limit}, too low for the 25 MiB that IDMX requires;"
            " run 'postfix-idmx setup'"
        )
    return sendmail_problem(settings) if inbound.inject == "sendmail" else None


def _size_limit(settings: Settings) -> int:
    """The lowest on a message's way in; 0 if there is none."""
    door = settings.seen_by(settings.service(names.INBOUND_DOOR))
    cleanup = settings.seen_by(settings.service(door["cleanup_service_name"]))
    limits = (int(seen["message_size_limit"] or 0) for seen in (settings, door, cleanup))
    return min(filter(None, limits), default=0)

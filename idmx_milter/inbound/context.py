"""All that follows from config.toml and Postfix's settings. A change makes a new one."""

from idmx_milter.config.model import Config, Inbound, Limits
from idmx_milter.inbound.authserv import authserv_ids
from idmx_milter.inbound.inject.choice import HEADROOM, make_injector, size_limit
from idmx_milter.inbound.inject.result_keeper import ResultKeeper
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.protocol.capabilities import MESSAGE_SIZE_FLOOR, Capabilities


class BridgeContext:
    def __init__(
        self, config: Config, inbound: Inbound, settings: Settings, keeper: ResultKeeper
    ) -> None:
        self.inbound = inbound
        self.spool_directory = config.inbound_dir
        self.injector = make_injector(config, inbound, settings, keeper)
        self.authserv_ids = {*authserv_ids(inbound, settings), settings["myhostname"].lower()}
        self.capabilities = Capabilities(
            max_message_size=largest_body(inbound.limits, settings),
            max_recipients=inbound.limits.max_recipients,
            discovery_pin_max_age=inbound.pin_max_age,
            abuse_contact=inbound.abuse_contact,
        )


def largest_body(limits: Limits, settings: Settings) -> int:
    bounds = [limits.spool_size // 2]
    if limits.max_message_size:
        bounds.append(limits.max_message_size)
    if postfix_limit := size_limit(settings):
        bounds.append(postfix_limit - HEADROOM)
    return max(min(bounds), MESSAGE_SIZE_FLOOR)

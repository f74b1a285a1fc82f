"""All that follows from config.toml and Postfix's settings. A change makes a new one."""

from idmx_milter.config.model import Config, Inbound
from idmx_milter.inbound.inject.choice import HEADROOM, make_injector, size_limit
from idmx_milter.postfix.settings import Settings
from idmx_milter.protocol.capabilities import MESSAGE_SIZE_FLOOR, Capabilities


class BridgeContext:
    def __init__(self, config: Config, inbound: Inbound, settings: Settings) -> None:
        self.inbound = inbound
        self.spool_directory = config.inbound_dir
        self.injector = make_injector(config, inbound, settings)
        hosts = (authority.partition(":")[0] for authority in inbound.hostnames)
        self.authserv_ids = frozenset([*hosts, settings["myhostname"].lower()])
        largest = inbound.limits.spool_size // 2
        if limit := size_limit(settings):
            largest = min(largest, limit - HEADROOM)
        self.capabilities = Capabilities(
            max_message_size=max(largest, MESSAGE_SIZE_FLOOR),
            discovery_pin_max_age=inbound.pin_max_age,
            abuse_contact=inbound.abuse_contact,
        )

"""The names under which the bridge reports its results."""

from idmx_milter.config.model import Inbound
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.protocol.trace import authserv_id


def authserv_ids(inbound: Inbound, settings: Settings) -> list[str]:
    hosts = {authority.partition(":")[0] for authority in inbound.hostnames}
    return sorted({authserv_id(host, settings["myhostname"]) for host in hosts})

"""Mail exchangers of our domains that `mynetworks` trusts, though they pass outside mail on."""

import ipaddress
from dataclasses import dataclass, replace

import tomlkit

from idmx_milter.admin.domains import exchangers_of, own_domains
from idmx_milter.config.model import Config
from idmx_milter.config.table import setting_name
from idmx_milter.net.exchangers import Exchangers, Standing
from idmx_milter.postfix.settings.networks import Networks
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.protocol.domain import Domain


@dataclass(frozen=True)
class Gateways:
    unlisted: dict[str, str]  # the name for each address that outbound.strangers lacks
    in_front_of: list[Domain]  # those whose MX records name only other hosts
    unanswered: list[Domain]


def find_gateways(config: Config, snapshot: PostfixSnapshot) -> Gateways:
    listing = own_domains(config, snapshot)
    domains = list(dict.fromkeys([*config.signing, *listing.domains]))
    answers = exchangers_of(replace(listing, domains=domains), config, snapshot)
    found = {domain: each for domain, each in answers.items() if isinstance(each, Exchangers)}
    settings = snapshot.settings
    lists = {tuple(settings.seen_by(service).items("mynetworks")) for service in settings.services}
    trusted = [Networks(list(entries), snapshot.lookup) for entries in lists]
    others = {address: name for each in found.values() for address, name in each.others.items()}

    def is_unlisted(address: str) -> bool:
        ip = ipaddress.ip_address(address)
        listed = ip.is_loopback or any(ip in network for network in config.outbound.strangers)
        return not listed and any(networks.trusts(address) for networks in trusted)

    return Gateways(
        {address: name for address, name in others.items() if is_unlisted(address)},
        [domain for domain, each in found.items() if each.standing is Standing.BEHIND],
        [domain for domain in domains if domain not in found],
    )


def with_strangers(text: str, addresses: list[str]) -> str:
    """Adds to outbound.strangers, keeping the layout of the configuration file."""
    document = tomlkit.parse(text)
    section = next((name for name in document if setting_name(name) == "outbound"), "outbound")
    table = document.setdefault(section, tomlkit.table())
    key = next((name for name in table if setting_name(name) == "strangers"), "strangers")
    table.setdefault(key, []).extend(addresses)
    return tomlkit.dumps(document)

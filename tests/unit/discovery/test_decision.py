"""Where Postfix demands authenticated TLS, a forged DNS answer must not redirect mail."""

from pathlib import Path

import pytest

from idmx_milter.config.load import parse_config
from idmx_milter.discovery.decision import Announcement, Choice, decide
from idmx_milter.discovery.endpoint import Advertisement, Endpoint
from idmx_milter.net.https import Peer
from idmx_milter.postfix.routing.rulings import Obstacle, Ruling
from idmx_milter.postfix.routing.tls_policy import TlsDemand

SECURE = TlsDemand("secure", ("nexthop", "dot-nexthop"), dnssec_suffices=True)
CONFIG = parse_config('[outbound]\nallow_networks = ["198.51.100.0/24"]', Path("config.toml"))


@pytest.mark.parametrize(
    ("targets", "validated", "used"),
    [
        (["provider.test"], False, []),
        (["provider.test"], True, ["provider.test"]),
        (["notbank.test"], False, []),
        (["provider.test", "idmx.bank.test"], False, ["idmx.bank.test"]),
    ],
)
def test_only_a_validated_or_inside_target_is_used(targets, validated, used):
    announcement = Announcement(Advertisement(tuple(map(Endpoint, targets)), validated), expires=0)
    peers = [Peer(target, 443, "198.51.100.1") for target in targets]
    decision = decide(
        "bank.test",
        announcement,
        peers,
        Ruling(Obstacle.TLS, "", SECURE),
        CONFIG,
        lambda peer: False,
    )
    assert decision.choice is (Choice.IDMX if used else Choice.UNUSABLE)
    assert [peer.host for peer in decision.peers] == used

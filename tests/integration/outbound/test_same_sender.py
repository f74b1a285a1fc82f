"""An IDMX request has the address, the TLS trust and the pace that SMTP would have."""

import asyncio
import itertools
import subprocess

import pytest

from tests.lab import wait_for
from tests.lab.answers import accept
from tests.lab.ca import Authority
from tests.lab.scene import BY_SMTP, FALLBACK, MILTER, SMTP, TRANSPORT, Scene

BY_IDMX = (MILTER, TRANSPORT)


@pytest.fixture(scope="module")
def scene(lab):
    return Scene(lab)


def client_of(scene, receiver, **options):
    tag = scene.host.send(f"bob@{receiver.domain}", **options)
    scene.drain()
    return [post.client for post in receiver.posts_of(tag)]


def test_the_ip_version_is_the_one_that_smtp_would_use(lab, scene):
    six, source = lab.receiver("both.test", version=6, mx=scene.mx), lab.new_address(version=6)
    four = lab.receiver("both.test")
    with scene.changed(smtp_address_preference="ipv6", smtp_bind_address6=source):
        assert client_of(scene, six) == [source]
    assert client_of(scene, four) == [scene.host.address]


def test_an_ip_version_that_postfix_does_not_use_means_smtp(lab, scene):
    receiver = lab.receiver("six.test", version=6, mx=scene.mx)
    with scene.changed(inet_protocols="ipv4"):
        assert scene.way("bob@six.test") == SMTP
    assert not receiver.gets


def test_a_senders_transport_keeps_its_address_and_its_pace(lab, scene):
    receiver, source = lab.receiver("bound.test", mx=scene.mx), lab.new_address()
    services = [
        f"own unix - - y - - smtp -o smtp_bind_address={source}",
        "slow unix - - y - - smtp",
    ]
    table = "inline:{bob@a.test=own:, carol@a.test=slow:}"
    main = {"sender_dependent_default_transport_maps": table, "slow_destination_rate_delay": "1s"}
    with scene.changed(*services, **main), scene.configured(outbound={"override_relayhost": True}):
        assert client_of(scene, receiver, sender="bob@a.test") == [source]
        assert client_of(scene, receiver) == [scene.host.address]
        assert scene.way("bob@bound.test", sender="carol@a.test") == FALLBACK


@pytest.mark.parametrize("parameter", ["smtp_tls_CAfile", "smtp_tls_CApath"])
def test_the_endpoint_meets_postfixs_trust_or_the_mail_goes_by_smtp(lab, scene, parameter):
    (directory := lab.directory / parameter).mkdir()
    private, suffix = Authority(directory), f"{parameter[-4:]}.test"
    subprocess.run(["openssl", "rehash", directory], check=True)
    name = f"idmx.good.{suffix}"
    good = lab.receiver(f"good.{suffix}", certificate=private.issue(lab.directory / name, name))
    other = lab.receiver(f"other.{suffix}", mx=scene.mx)  # from the CA in outbound.ca_file
    trust = private.certificate if parameter.endswith("file") else directory
    with scene.changed(smtp_tls_policy_maps="static:secure", **{parameter: trust}):
        assert client_of(scene, good)
        scene.host.send(to := f"bob@{other.domain}")
        scene.host.wait_for_log(to, "handed to SMTP", "does not meet Postfix's TLS policy")
        assert not other.gets + other.posts


def test_only_does_not_override_a_tls_policy(scene):
    domain = scene.new_domain()
    with scene.changed(smtp_tls_policy_maps="static:{fingerprint match=00:11}"):
        with scene.configured(outbound={"only": [domain]}):
            [found] = scene.host.cli_json("discover", domain)
            assert (found["route"], "despite_tls_policy" in found["reason"]) == ("smtp", True)
        with scene.configured(outbound={"despite_tls_policy": [domain.upper()]}):
            scene.wait_for_route(domain)
            assert scene.way(f"bob@{domain}") in BY_IDMX


@pytest.mark.parametrize(
    "delay", ["smtp_destination", "default_destination", "smtp_transport", "default_transport"]
)
def test_a_rate_delay_is_kept(scene, delay):
    domain = scene.routed_domain()
    with scene.changed(**{f"{delay}_rate_delay": "2s"}):
        tags = [scene.host.send(f"bob@{domain}") for _ in range(2)]
        assert [scene.ways(tag) for tag in tags] == [{f"bob@{domain}": TRANSPORT}] * 2
    first, second = (scene.receiver.posts_of(tag)[0].at for tag in tags)
    assert abs(second - first) > 1  # Postfix counts in whole seconds


def test_wiring_that_would_ignore_a_rate_delay_means_smtp(scene):
    domain = scene.routed_domain()
    with scene.changed(smtp_destination_rate_delay="1s", idmx_destination_rate_delay="0s"):
        assert scene.way(f"bob@{domain}") in BY_SMTP
        scene.host.wait_for_log(domain, "lack the SMTP client's rate delay")


def test_a_lowered_concurrency_limit_is_kept(lab, scene):
    changes = []

    async def slowly(exchange):
        changes.append(1)
        await asyncio.sleep(0.3)
        changes.append(-1)
        await accept(exchange)

    receiver = lab.receiver("narrow.test", slowly)
    with scene.changed(smtp_destination_concurrency_limit=2):
        scene.host.cli("discover", receiver.domain)
        for _ in range(8):
            scene.host.send("bob@narrow.test", by="sendmail")
        wait_for(lambda: len(changes) == 16)
        scene.drain()
    assert max(itertools.accumulate(changes)) <= 2

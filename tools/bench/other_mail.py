"""The rows on what the product costs mail that goes by SMTP."""

import contextlib
import signal
from functools import partial

from tests.lab import new_tag, wait_for
from tools.bench import resolver
from tools.bench.clients import author, by_sendmail, in_one_session, recipients_at
from tools.bench.results import Result, hand_over_times, rates, times
from tools.bench.rig import CLIENTS, IDMX, LEGACY, SMTP, Destination, Route
from tools.bench.speed import alternate, throughput

ON, OFF = "product on", "product off"
KINDS = {ON: IDMX, OFF: SMTP}
SLOW, FILTERED = "sluggish.test", "filtered.test"
_SLOW_ANSWER = 6  # seconds, which is longer than the milter waits


def legacy(rig, plan):
    """throughput to a domain without IDMX, product on against off"""
    routes = {label: rig.route(kind, LEGACY) for label, kind in KINDS.items()}
    rate = rates(throughput(rig, routes, plan.thorough(), 800, settled=False))
    yield Result("Throughput to a domain without IDMX", *rate.values())


def unknown(rig, plan):
    """300 new domains without IDMX, on one connection and by sendmail, with real DNS delays"""
    with _behind_a_resolver(rig) as (rig, routes, _):
        zones = mixed_zones(plan.scaled(300))
        for way, send in (
            ("on one connection", lambda host, to: _in_new_session(rig, host, to)),
            ("by sendmail", by_sendmail),
        ):
            measure = partial(_to_new_domains, rig, zones, send, silent=[resolver.MUTE])
            samples = alternate(routes, plan.brief().rounds, measure)
            work = f"{len(zones)} new domains without IDMX, {way}"
            yield Result(f"{work}: to hand over", *hand_over_times(samples).values())
            yield Result(f"{work}: to deliver", *times(samples).values())


def dead(rig, plan):
    """the same on one connection, with a resolver that never answers"""
    with _behind_a_resolver(rig) as (rig, routes, dns):
        dns.signal(signal.SIGSTOP)
        zones, send = mixed_zones(plan.scaled(300)), partial(_in_new_session, rig)
        # Once, since the product then knows that the resolver is dead.
        samples = alternate(routes, 1, partial(_to_new_domains, rig, zones, send, silent=zones))
        work = f"{len(zones)} new domains, with the resolver dead: to hand over"
        yield Result(work, *hand_over_times(samples).values())


@contextlib.contextmanager
def _behind_a_resolver(outer):
    with outer.apart() as rig:
        dns = resolver.Resolver(rig.lab)
        with (rig.lab.directory / "etc" / "hosts").open("a") as hosts:  # or smtpd would ask DNS
            hosts.writelines(f"{address} client{n}.test\n" for n, address in enumerate(CLIENTS))
        limit = {"smtpd_client_connection_count_limit": 0}  # it stands for many hosts
        receiver = Destination(rig.lab.host(LEGACY, catch_all=True, main=limit))
        for zone in resolver.DELAYS:
            rig.lab.dns.set(f"*.{zone}", "MX", f"10 {receiver.host.hostname}.")
        senders = {
            k: rig.route(kind, LEGACY, receiver=receiver).sender for k, kind in KINDS.items()
        }
        yield rig, {k: Route(host, receiver, "test", SMTP) for k, host in senders.items()}, dns


def mixed_zones(count):
    """In the resolver's shares, evenly mixed."""
    hundred = [zone for zone, share in resolver.SHARES.items() for _ in range(share)]
    return [hundred[(99 + 37 * number) % 100] for number in range(count)]


def _in_new_session(rig, host, to):
    in_one_session(host, to, source=next(rig.clients))


def _to_new_domains(rig, zones, send, route, silent):
    """Mail for the `silent` zones must be in the queue afterwards, and the rest must arrive."""
    sender, to = route.sender, recipients_at(f"{new_tag()}.{zone}" for zone in zones)
    stuck = sorted(address for address in to if address.endswith(tuple(silent)))
    sample = rig.measure(route, len(to) - len(stuck), lambda: send(sender, to))

    def queued():
        return sorted(each["address"] for entry in sender.queue() for each in entry["recipients"])

    wait_for(lambda: queued() == stuck, f"a queue of the {len(stuck)} messages without DNS")
    sender.tool("postsuper", "-d", "ALL")
    return sample


def beside(rig, plan):
    """72 plain messages among 8 for a slow or a filtered receiver, on one connection"""
    routes = {label: rig.route(kind, LEGACY) for label, kind in KINDS.items()}
    troubled = {
        domain: rig.new_receiver(domain, {domain: [domain]}, {domain: 0.05})
        for domain in (SLOW, FILTERED)
    }
    side_routes = [
        rig.route(kind, domain, receiver=receiver)
        for domain, receiver in troubled.items()
        for kind in KINDS.values()
    ]
    slow, link = troubled[SLOW].host, troubled[FILTERED].links[FILTERED]
    slow.postconf(smtpd_data_restrictions=f"sleep {_SLOW_ANSWER}")
    slow.reload_postfix()
    link.cut()
    link.signal(signal.SIGSTOP)
    rig.settle(routes[ON])
    count = plan.scaled(8)

    def send(domain, route):
        to = recipients_at([domain, *[LEGACY] * 9] * count)
        return rig.measure(route, 9 * count, lambda: _in_new_session(rig, route.sender, to))

    for domain, trouble in ((SLOW, "slow"), (FILTERED, "filtered")):
        for when in ("at first", "again"):
            took = times(alternate(routes, 1, partial(send, domain)))
            work = f"{9 * count} plain messages among {count} for a {trouble} receiver, {when}"
            yield Result(work, *took.values())
    link.signal(signal.SIGCONT)
    _expect_the_rest(rig, side_routes, 2 * count)
    for receiver in troubled.values():
        receiver.host.stop()


def _expect_the_rest(rig, routes, count):
    """Each route has carried `count` messages, once its receiver has recovered."""

    def is_empty(sender):
        if any(entry["queue_name"] == "deferred" for entry in sender.queue()):
            sender.tool("postqueue", "-f")
        return sender.queue_is_empty()

    for route in routes:
        wait_for(partial(is_empty, route.sender), "mail for the troubled receivers", 120)
    for route in routes:
        route.receiver.host.drain()
        rig.check(route, route.receiver.host.mail(f"<{author(route.sender)}>"), count)

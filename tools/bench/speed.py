"""The rows that set IDMX against SMTP."""

import time
from dataclasses import replace

from tests.lab import wait_for
from tools.bench.clients import SUBMITTERS, in_one_session, in_sessions, message, recipients_at
from tools.bench.results import DAEMONS, POSTFIX, Result, cpu_times, hand_over_times, rates, times
from tools.bench.rig import (
    FAR,
    FARTHER,
    FARTHEST,
    IDMX,
    MILTER,
    NEAR,
    REUSE,
    ROUND_TRIPS,
    SMTP,
    TRANSPORT,
    Route,
)

LARGE = 25 << 20
SPREAD = "spread.test"


def alternate(subjects, rounds, measure):
    """Measures each of `subjects` once a round. They take turns to go first."""
    labels, samples = list(subjects), {label: [] for label in subjects}
    for turn in range(rounds):
        first = turn % len(labels)
        for label in labels[first:] + labels[:first]:
            samples[label].append(measure(subjects[label]))
    return samples


def throughput(rig, routes, plan, count, send=None, settled=True):
    """`send(route, count)` takes the place of `rig.many`."""
    send, count = send or rig.many, plan.scaled(count)
    for route in routes.values():
        if settled and not plan.quick:
            rig.settle(route)
        send(route, min(count, 4 * SUBMITTERS))  # so that Postfix has started its processes
    return alternate(routes, plan.rounds, lambda route: send(route, count))


def _routes(rig, domain, *kinds):
    return {kind: rig.route(kind, domain) for kind in kinds}


def latency(rig, plan):
    """one message, 50 ms round trip"""

    def reconnecting(route):
        route.receiver.links[FAR].cut()
        time.sleep(0.05)  # for both ends to notice
        return rig.one(route)

    routes = {MILTER: replace(rig.route(IDMX, FAR), path=MILTER)}
    routes |= _routes(rig, FAR, TRANSPORT, SMTP, REUSE)
    rig.settle(routes[MILTER])
    took = times(alternate(routes, 3 * plan.rounds, rig.one))
    work = "One message, 50 ms round trip"
    for path, baseline in ((MILTER, SMTP), (TRANSPORT, SMTP), (MILTER, REUSE)):
        yield Result(work, took[path], took[baseline])
    took = times(alternate({k: routes[k] for k in (SMTP, MILTER)}, plan.rounds, reconnecting))
    yield Result(f"{work}, no open connection", took[MILTER], took[SMTP])


def _to_one_domain(rig, plan, domain, count, work):
    routes = _routes(rig, domain, IDMX, SMTP, REUSE)
    samples = throughput(rig, routes, plan, count)
    if domain != NEAR and plan.scaled(count) > 4 * SUBMITTERS:  # only while mail is waiting
        assert routes[REUSE].sender.log_lines(domain, "conn_use="), "Postfix reused no connection"
    rate = rates(samples)
    yield from (Result(f"Throughput, {work}", rate[IDMX], rate[kind]) for kind in (SMTP, REUSE))
    ours = replace(cpu_times(samples, DAEMONS)[IDMX], label="our three daemons")
    theirs = replace(cpu_times(samples, POSTFIX)[SMTP], label="both Postfix hosts, for SMTP")
    yield Result(f"CPU for a message, {work}", ours, theirs)


def loopback(rig, plan):
    """throughput to one domain on loopback, and CPU for a message"""
    return _to_one_domain(rig, plan, NEAR, 800, "on loopback")


def distant(rig, plan):
    """the same with a round trip of 50 ms"""
    return _to_one_domain(rig, plan.brief(), FAR, 600, "50 ms round trip")


def remote(rig, plan):
    """the same with a round trip of 150 ms"""
    return _to_one_domain(rig, replace(plan, rounds=1), FARTHEST, 600, "150 ms round trip")


def spread(rig, plan):
    """throughput spread over 200 domains, 50 ms round trip"""
    domains = [f"d{number}.{SPREAD}" for number in range(plan.scaled(200))]
    receiver = rig.new_receiver(SPREAD, {SPREAD: domains}, {SPREAD: ROUND_TRIPS[FAR]})
    routes = {kind: Route(rig.sender(kind), receiver, SPREAD, kind) for kind in (IDMX, SMTP)}
    _learn_routes(rig, routes[IDMX], domains)

    def send(route, count):
        to = recipients_at(domains[number % len(domains)] for number in range(count))
        return rig.measure(route, count, lambda: in_sessions(route.sender, to))

    rate = rates(throughput(rig, routes, plan, 600, send))
    receiver.host.stop()
    work = f"Throughput over {len(domains)} domains, 50 ms round trip"
    yield Result(work, rate[IDMX], rate[SMTP])


def _learn_routes(rig, route, domains):
    """From a first message to each domain, which may go either way."""
    sender, receiver = route.sender, route.receiver.host
    in_sessions(sender, recipients_at(domains))
    receiver.wait_for_mail("", len(domains), timeout=120)
    wait_for(lambda: sender.routes() >= set(domains), "a route for each domain")
    rig.note_new_route(sender)
    for file in (receiver.maildir / "box" / "new").iterdir():
        file.unlink()


def mailing(rig, plan):
    """a list's 300 messages on one connection, 100 ms round trip"""
    routes, count = _routes(rig, FARTHER, IDMX, SMTP), plan.scaled(300)
    rig.settle(routes[IDMX])

    def send(route):
        to, source = recipients_at([FARTHER] * count), next(rig.clients)
        return rig.measure(route, count, lambda: in_one_session(route.sender, to, source=source))

    samples = alternate(routes, plan.brief().rounds, send)
    work = f"{count} messages on one connection, 100 ms round trip"
    yield Result(f"{work}: to hand over", *hand_over_times(samples).values())
    yield Result(f"{work}: to deliver", *times(samples).values())


def large(rig, plan):
    """25 MiB, 50 ms round trip"""
    routes, size = _routes(rig, FAR, IDMX, SMTP), plan.scaled(LARGE)
    if not plan.quick:
        rig.settle(routes[IDMX])
    took = times(alternate(routes, plan.rounds, lambda route: rig.many(route, 1, size)))
    yield Result(f"{size / 2**20:.3g} MiB, 50 ms round trip", *took.values())


def recipients(rig, plan):
    """one message to 1,000 recipients, 50 ms round trip"""
    routes, count = _routes(rig, FAR, IDMX, SMTP), plan.scaled(1000)
    if not plan.quick:
        rig.settle(routes[IDMX])

    def send(route):
        sender, to, source = route.sender, recipients_at([FAR] * count), next(rig.clients)
        return rig.measure(route, count, lambda: sender.submit(to, message(sender), source=source))

    samples = alternate(routes, plan.rounds, send)
    work = f"One message to {count:,} recipients, 50 ms round trip"
    yield Result(f"{work}: to hand over", *hand_over_times(samples).values())
    yield Result(f"{work}: to deliver", *times(samples).values())

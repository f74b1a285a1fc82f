"""The rows that set IDMX against SMTP."""

import time

from tools.bench.results import Figure, Result
from tools.bench.rig import FAR, LEGACY, MILTER, NEAR, REUSE, SMTP, SUBMITTERS, TRANSPORT

SENDERS = (MILTER, TRANSPORT)
LARGE = 25 << 20


def alternate(subjects, rounds, measure):
    """Measures each of `subjects` once a round. They take turns to go first."""
    labels, samples = list(subjects), {label: [] for label in subjects}
    for turn in range(rounds):
        first = turn % len(labels)
        for label in labels[first:] + labels[:first]:
            samples[label].append(measure(subjects[label]))
    return samples


def throughput(rig, routes, rounds, count):
    for route in routes.values():  # so that Postfix has started its processes
        rig.many(route, min(count, 4 * SUBMITTERS))
    return alternate(routes, rounds, lambda route: rig.many(route, count))


def figures(samples, unit, value):
    return {
        label: Figure(label, [value(sample) for sample in taken], unit, taken)
        for label, taken in samples.items()
    }


def rates(samples):
    return figures(samples, "/s", lambda sample: 1 / sample.elapsed)


def times(samples):
    return figures(samples, " ms", lambda sample: 1000 * sample.elapsed)


def _routes(rig, domain, *kinds):
    return {kind: rig.route(kind, domain) for kind in kinds}


def latency(rig, plan):
    """one message, 50 ms round trip"""

    def reconnecting(route):
        rig.proxy.cut()
        time.sleep(0.05)  # for both ends to notice
        return rig.one(route)

    routes = _routes(rig, FAR, SMTP, REUSE, *SENDERS)
    took = times(alternate(routes, 2 * plan.rounds, rig.one))
    work = "One message, 50 ms round trip"
    for door in SENDERS:
        yield Result(work, took[door], took[SMTP], at_most=0.25)
    yield Result(work, took[MILTER], took[REUSE])
    took = times(alternate({k: routes[k] for k in (SMTP, MILTER)}, plan.rounds, reconnecting))
    yield Result(f"{work}, no open connection", took[MILTER], took[SMTP])


def distant(rig, plan):
    """throughput to one domain, 50 ms round trip"""
    routes = _routes(rig, FAR, SMTP, REUSE, *SENDERS)
    count = plan.scaled(600)
    rate = rates(throughput(rig, routes, plan.rounds, count))
    if count > 4 * SUBMITTERS:  # Postfix reuses connections only while mail is waiting
        assert routes[REUSE].sender.log_lines("conn_use="), "Postfix reused no connection"
    for door in SENDERS:
        for baseline, factor in ((SMTP, 4), (REUSE, 1.5)):
            yield Result("Throughput, 50 ms round trip", rate[door], rate[baseline], factor)


def loopback(rig, plan):
    """throughput on loopback"""
    routes = _routes(rig, NEAR, SMTP, REUSE, *SENDERS)
    rate = rates(throughput(rig, routes, plan.rounds, plan.scaled(800)))
    work = "Throughput on loopback"
    yield Result(work, rate[MILTER], rate[SMTP], at_least=1)
    yield Result(work, rate[MILTER], rate[REUSE])
    yield Result(work, rate[TRANSPORT], rate[SMTP])


def legacy(rig, plan):
    """mail to a domain without IDMX, product on against off"""
    routes = {"product off": rig.route(SMTP, LEGACY), "product on": rig.route(MILTER, LEGACY)}
    rate = rates(throughput(rig, routes, plan.rounds, plan.scaled(800)))
    yield Result("Mail to a domain without IDMX", rate["product on"], rate["product off"], 0.85)


def large(rig, plan):
    """25 MiB, 50 ms round trip"""
    size = plan.scaled(LARGE)
    routes = _routes(rig, FAR, SMTP, *SENDERS)
    took = times(alternate(routes, plan.rounds, lambda route: rig.many(route, 1, size)))
    for door in SENDERS:
        work = f"{size / 2**20:.3g} MiB, 50 ms round trip"
        yield Result(work, took[door], took[SMTP], at_most=1)

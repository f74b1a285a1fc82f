"""The rows on what the product costs as its stores and backlogs grow, and on its memory."""

import contextlib
import time

from idmx_milter.config.load import load_config
from idmx_milter.discovery import store
from idmx_milter.inbound.store import sqlite_store
from idmx_milter.outbound.delivery.pacing import MAX_IN_FLIGHT
from idmx_milter.postfix import names
from idmx_milter.runtime.database import open_durable
from tests.lab import answers, wait_for
from tools.bench.results import Figure, Result
from tools.bench.rig import MILTER, NEAR, TRANSPORT, Sample, patience, submit
from tools.bench.speed import alternate, figures, throughput

FLAT = 1.25  # what ten times the stored entries may cost
_SENDING = ("milter", "policy", "sending Postfix")


def _cpu(samples, processes):
    return figures(samples, " ms", lambda s: 1000 * sum(s.cpu[name] for name in processes)).values()


@contextlib.contextmanager
def _filling(path, migrations):
    with contextlib.closing(open_durable(path, migrations)) as database, database:
        database.execute("PRAGMA cache_size=-200000")
        database.execute("BEGIN")
        yield database


def policy(rig, plan):
    """policy lookup with 50,000 domains against 50"""
    count = plan.scaled(10_000)

    def look_up(prepared):
        host, domains = prepared
        asked = [domains[index * 7919 % len(domains)] for index in range(count)]  # scattered
        socket = host.queue_dir / names.POLICY_SOCKET
        table = host.postconf("-h", "transport_maps").replace(names.POLICY_SOCKET, str(socket))
        keys = "\n".join([*asked, ""]).encode()
        began = time.monotonic()
        printed = host.tool("postmap", "-q", "-", table, input=keys)
        elapsed = time.monotonic() - began
        assert printed.splitlines() == [f"{d}\t{names.route_for(d)}" for d in asked], printed[:200]
        return 1e6 * elapsed / count

    hosts = {f"{n:,} domains": _routing_host(rig, n) for n in (50, max(51, plan.scaled(50_000)))}
    taken = alternate(hosts, plan.rounds, look_up)
    few, many = (Figure(label, values, " µs") for label, values in taken.items())
    for host, _ in hosts.values():
        host.stop()
    yield Result("Policy lookup", many, few, at_most=2)


def _routing_host(rig, count):
    """Only its policy daemon runs, so nothing asks DNS about these made-up domains."""
    host = rig.lab.host(f"routes{count}.test", sends=True, start=False)
    host.cli("setup")
    config, now = load_config(host.config_file), time.time()
    domains, later = [f"domain{number}.test" for number in range(count)], now + 86_400
    with _filling(store.store_path(config), store.MIGRATIONS) as database:
        for domain in domains:
            route = store.Route(domain, "SVCB record", "", now, later, None, later, now, True)
            store.write_route(database, route)
    lines = "".join(f"{domain} {domain}\n" for domain in domains)
    host.tool("postmap", "-i", config.routes_table, input=lines.encode())
    host.policy.start()
    return host, domains


def held(rig, plan):
    """cost per message with 10,000 held deliveries against 1,000"""
    busy = rig.lab.receiver(
        "busy.test", answers.problem(429, "rate_limited", {"retry-after": "3600"})
    )
    step, routes = plan.scaled(200), {}
    totals = [times * max(step * plan.rounds, plan.scaled(1000)) for times in (1, 10)]
    for total in totals:
        sender = rig.new_sender(MILTER)
        routes[f"{total:,} held"] = rig.route(MILTER, NEAR, sender)
        sender.cli("discover", busy.domain)
        if before_timing := total - step * plan.rounds:
            _hold(rig, sender, busy, before_timing)
    holding = alternate(routes, plan.rounds, lambda route: _hold(rig, route.sender, busy, step))
    few, many = _cpu(holding, _SENDING)
    yield Result("Sender's CPU to hold a message", many, few, at_most=FLAT)
    few, many = _cpu(throughput(rig, routes, plan.rounds, plan.scaled(600)), _SENDING)
    yield Result("Sender's CPU to deliver a message", many, few, at_most=FLAT)
    for route, total in zip(routes.values(), totals, strict=True):
        reasons = [to["delay_reason"] for m in route.sender.queue() for to in m["recipients"]]
        assert sum("rate_limited" in reason for reason in reasons) == len(reasons) == total
        route.sender.stop()


def _hold(rig, sender, busy, count):
    def waiting():
        return any(any((sender.queue_dir / name).iterdir()) for name in ("incoming", "active"))

    before, began = rig.cpu(sender, rig.receiver), time.monotonic()
    submit(sender, busy.domain, count)
    wait_for(lambda: not waiting(), f"{count} deferrals", patience(count))
    elapsed, after = time.monotonic() - began, rig.cpu(sender, rig.receiver)
    busy.posts.clear()
    return Sample(
        elapsed / count, {name: (after[name] - before[name]) / count for name in _SENDING}
    )


def stalled(rig, plan):
    """mail to a healthy domain while 1,000 messages wait for a stalled one"""
    silent, count = rig.lab.receiver("stalled.test", answers.hang), plan.scaled(1000)
    sender = rig.new_sender(TRANSPORT)
    route = rig.route(TRANSPORT, NEAR, sender)
    sender.cli("discover", silent.domain)
    submit(sender, silent.domain, count)
    taken = []

    def backlog_is_deferred():
        taken.append(1000 * rig.one(route).elapsed)
        return len(list((sender.queue_dir / "active").iterdir())) <= MAX_IN_FLIGHT

    wait_for(backlog_is_deferred, f"{count} deferrals", patience(count))
    assert len(sender.queue()) == count
    sender.milter.kill()  # it would wait for the stalled requests
    sender.stop()
    slowest = Figure(f"slowest of {len(taken)}", [max(taken)], " ms")
    yield Result(f"One message beside {count:,} for a stalled domain", slowest, at_most=1000)


def records(rig, plan):
    """cost per message with 1,000,000 idempotency records against 100,000"""
    routes = {}
    for count in (plan.scaled(100_000), plan.scaled(1_000_000)):
        host = _receiver_with_records(rig, count)
        routes[f"{count:,} records"] = rig.route(MILTER, host.domain, receiver=host)
    few, many = _cpu(throughput(rig, routes, plan.rounds, plan.scaled(600)), ["bridge"])
    for route in routes.values():
        route.receiver.stop()
    yield Result("Bridge's CPU per message", many, few, at_most=FLAT)


def _receiver_with_records(rig, count):
    host = rig.lab.host(f"records{count}.test", receives=True, catch_all=True, start=False)
    host.publish_records(host.cli("setup").stdout)
    path = load_config(host.config_file).inbound_dir / sqlite_store.FILE_NAME
    with _filling(path, sqlite_store.MIGRATIONS) as database:
        database.execute(
            "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?)"
            " INSERT INTO record SELECT randomblob(16), ?, randomblob(32), randomblob(70) FROM n",
            (count, int(time.time())),
        )
    host.start(setup=False)
    return host


def memory(rig, plan):
    """memory of the three daemons, idle after all the rows before it"""
    route = rig.route(MILTER, NEAR)
    rig.many(route, plan.scaled(200))
    daemons = (route.sender.milter, route.sender.policy, route.receiver.bridge)
    sizes = [daemon.memory() / 2**20 for daemon in daemons]
    label = "milter {:.0f}, policy {:.0f}, bridge {:.0f}".format(*sizes)
    yield Result("Resident memory, idle", Figure(label, [sum(sizes)], " MiB"), at_most=200)

"""The rows on what the product costs as its stores and backlogs grow, and on its memory."""

import contextlib
import socket
import time

from idmx_milter.config.load import load_config
from idmx_milter.inbound.store import sqlite_store
from idmx_milter.outbound.delivery.pacing import MAX_IN_FLIGHT
from idmx_milter.postfix.settings import names
from idmx_milter.protocol.schedule import JITTER
from idmx_milter.runtime.database import open_durable
from tests.lab import answers, wait_for
from tools.bench.clients import patience, submit
from tools.bench.cpu import wake_ups
from tools.bench.results import Figure, Result, cpu_times, rates
from tools.bench.rig import FAR, IDMX, NEAR, SMTP, TRANSPORT, Destination, Sample, cpu
from tools.bench.speed import alternate, throughput

_SENDER = ("milter", "policy", "sending Postfix")
_IDLE = 10  # seconds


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
        host, table, domains = prepared
        asked = [domains[index * 7919 % len(domains)] for index in range(count)]  # scattered
        keys = "\n".join([*asked, ""]).encode()
        began = time.monotonic()
        printed = host.tool("postmap", "-q", "-", table, input=keys, cwd=host.queue_dir)
        elapsed = time.monotonic() - began
        assert printed.splitlines() == [f"{d}\t{names.route_for(d)}" for d in asked], printed[:200]
        return 1e6 * elapsed / count

    with contextlib.ExitStack() as running:
        sizes = (50, max(51, plan.scaled(50_000)))
        hosts = {f"{n:,} domains": running.enter_context(_routing_host(rig, n)) for n in sizes}
        taken = alternate(hosts, plan.rounds, look_up)
    few, many = (Figure(label, values, " µs") for label, values in taken.items())
    yield Result("Policy lookup", many, few)


@contextlib.contextmanager
def _routing_host(rig, count):
    """We stand in for its milter's feed, so nothing asks DNS about these made-up domains."""
    host = rig.lab.host(f"routes{count}.test", sends=True, config=rig.defaults, start=False)
    host.cli("setup")
    domains = [f"domain{number}.test" for number in range(count)]
    with socket.create_server(
        str(host.queue_dir / names.FEED_SOCKET), family=socket.AF_UNIX
    ) as feed:
        feed.settimeout(60)
        host.policy.launch()
        with feed.accept()[0] as link:
            link.sendall("".join([*(f"+{domain}\n" for domain in domains), "\n"]).encode())
            host.policy.wait_until_ready()
            yield host, _queue_managers_table(host), domains
            host.stop()


def _queue_managers_table(host):
    """postmap reads only main.cf, so the table's options are copied there from master.cf."""
    lines = host.postconf("-P", f"{names.RESOLVER}/unix").splitlines()
    host.postconf("-e", *(line.split("/", 2)[2] for line in lines))
    return host.postconf("-xh", names.ROUTES_HOOK)


def backlog(rig, plan):
    """20,000 messages queued in an outage, retried and drained, against 2,000"""
    small, large = plan.scaled(2000), plan.scaled(20_000)
    queued, retried, flushed, drained = stages = {}, {}, {}, {}
    for kind, count in ((SMTP, small), (IDMX, small), (IDMX, large)):
        for stage, sample in zip(stages, _outage(rig, kind, count), strict=True):
            if sample:
                stage[f"{kind}, {count:,}"] = [sample]
    work = "Sender's CPU for a message in an outage"
    _, few, many = cpu_times(queued, _SENDER).values()
    yield Result(f"{work}: to queue it", many, few)
    few, many = cpu_times(retried, _SENDER).values()
    yield Result(f"{work}: in a round of our retries", many, few)
    smtp, few, many = cpu_times(flushed, _SENDER).values()
    yield from (Result(f"{work}: in a queue run of Postfix's", ours, smtp) for ours in (few, many))
    smtp, few, many = rates(drained).values()
    yield Result("Draining the queue, 50 ms round trip", few, smtp)
    yield Result("Draining the queue, 50 ms round trip", many, few)


def _outage(rig, kind, count):
    route = rig.route(kind, FAR, rig.new_sender(kind))
    sender, link = route.sender, rig.receiver.links[FAR]

    def waiting():
        return any(any((sender.queue_dir / name).iterdir()) for name in ("incoming", "active"))

    def until_all_are_deferred(action):
        before, began = cpu(route), time.monotonic()
        action()
        wait_for(lambda: not waiting(), f"{count} deferrals", patience(count))
        elapsed = time.monotonic() - began
        return Sample(count, elapsed, elapsed, cpu(route) - before)

    def flush():
        logged = sender.maillog.stat().st_size
        sender.tool("postqueue", "-f")
        wait_for(lambda: sender.maillog.stat().st_size > logged, "the queue run to begin")

    link.kill()
    queued, retried = until_all_are_deferred(lambda: submit(sender, FAR, count)), None
    if kind == IDMX:
        first_retry = load_config(sender.config_file).outbound.schedule.first_retry
        retried = until_all_are_deferred(lambda: time.sleep(first_retry * (1 + JITTER)))
    flushed = until_all_are_deferred(flush)
    link.start()
    drained = rig.measure(route, count, lambda: sender.tool("postqueue", "-f"))
    sender.stop()
    return queued, retried, flushed, drained


def stalled(rig, plan):
    """mail to a healthy domain while 1,000 messages wait for a stalled one"""
    silent, count = rig.lab.receiver("stalled.test", answers.hang), plan.scaled(1000)
    sender = rig.new_sender(TRANSPORT)
    route = rig.route(TRANSPORT, NEAR, sender)
    sender.cli("discover", silent.domain)
    submit(sender, silent.domain, count)
    taken = []

    def backlog_is_deferred():
        taken.append(1000 * rig.one(route).delivered)
        return len(list((sender.queue_dir / "active").iterdir())) <= MAX_IN_FLIGHT

    wait_for(backlog_is_deferred, f"{count} deferrals", patience(count))
    assert len(sender.queue()) == count
    sender.milter.kill()  # it would wait for the stalled requests
    sender.stop()
    slowest = Figure(f"slowest of {len(taken)}", [max(taken)], " ms")
    yield Result(f"One message beside {count:,} for a stalled domain", slowest)


def records(rig, plan):
    """cost per message with 1,000,000 idempotency records against 100,000"""
    routes = {}
    for count in (plan.scaled(100_000), plan.scaled(1_000_000)):
        host = _receiver_with_records(rig, count)
        routes[f"{count:,} records"] = rig.route(IDMX, host.domain, receiver=Destination(host))
    few, many = cpu_times(throughput(rig, routes, plan, 600, settled=False), ["bridge"]).values()
    for route in routes.values():
        route.receiver.host.stop()
    yield Result("Bridge's CPU per message", many, few)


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
    """memory of the three daemons and the milter's wake-ups, idle after all the rows before it"""
    route = rig.route(IDMX, NEAR)
    rig.many(route, plan.scaled(200))
    daemons = (route.sender.milter, route.sender.policy, route.receiver.host.bridge)
    time.sleep(_IDLE * plan.scale)
    before = wake_ups(route.sender.milter.pid)
    time.sleep(_IDLE * plan.scale)
    woken = (wake_ups(route.sender.milter.pid) - before).total() / (_IDLE * plan.scale)
    yield Result("Wake-ups, idle", Figure("milter", [woken], "/s"))
    sizes = [daemon.memory() / 2**20 for daemon in daemons]
    label = "milter {:.0f}, policy {:.0f}, bridge {:.0f}".format(*sizes)
    yield Result("Resident memory, idle", Figure(label, [sum(sizes)], " MiB"))

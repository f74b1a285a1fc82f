"""The row on the commands and on start-up, as the signing domains grow."""

import signal
import time
from functools import partial

from tools.bench import resolver
from tools.bench.results import Figure, Result
from tools.bench.speed import alternate


def commands(rig, plan):
    """setup, doctor, status, key show and start-up with 1,000 signing domains against 1"""
    with rig.apart() as rig:
        dns = resolver.Resolver(rig.lab)
        many, usual_rounds = max(2, plan.scaled(1000)), plan.brief().rounds
        counts = {f"{many:,} signing domains": many, "1 signing domain": 1}
        hosts = {label: _signing_host(rig, count) for label, count in counts.items()}

        def timed(work, action, rounds=usual_rounds):
            taken = alternate(hosts, rounds, partial(_milliseconds, action))
            return Result(work, *(Figure(label, values, " ms") for label, values in taken.items()))

        yield timed("`setup`, making the keys", lambda host: host.cli("setup"), rounds=1)
        for label, host in hosts.items():
            printed = host.cli("key", "show", check=False).stdout
            assert printed.count("._idmxkey.") >= counts[label], printed[:1000]
            host.publish_records(printed)
            host.start_postfix()
        yield timed("Start-up of the milter and the policy daemon", _restart)
        for command in ("setup", "doctor", "status", "key show"):
            yield timed(f"`{command}`", lambda host, command=command: host.cli(*command.split()))
        host = _signing_host(rig, count := max(3, plan.scaled(200)))
        host.start()
        dns.signal(signal.SIGSTOP)
        taken = _milliseconds(lambda host: host.cli("doctor", check=False), host)
        yield Result("`doctor`, resolver dead", Figure(f"{count} signing domains", [taken], " ms"))


def _signing_host(rig, count):
    """The resolver takes 60 ms for each of its domains."""
    domains = [f"d{number}.of{count}.{resolver.QUICK}" for number in range(count)]
    host = rig.lab.host(domains[0], sends=True, config=rig.defaults, start=False)
    keys = host.directory / "keys"
    host.configure(signing={d: {"selector": "s1", "key": f"{keys}/{d}.s1.pem"} for d in domains})
    return host


def _restart(host):
    for daemon in host.daemons:
        if daemon.running:
            daemon.kill()
        daemon.launch()
    for daemon in host.daemons:
        daemon.wait_until_ready()


def _milliseconds(action, host):
    began = time.monotonic()
    action(host)
    return 1000 * (time.monotonic() - began)

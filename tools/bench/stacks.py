"""The rows on whole mail servers, with their tables, filters and logins."""

from tests.lab import OUTSIDE
from tests.lab.stacks import StackLab
from tools.bench.clients import author, in_sessions, recipients_at
from tools.bench.other_mail import OFF, ON
from tools.bench.results import Result, rates
from tools.bench.rig import FAR, IDMX, LEGACY, NEAR, SMTP, Route
from tools.bench.speed import throughput


def mailcow(rig, plan):
    """throughput from mailcow: without IDMX, and by IDMX with a round trip of 50 ms"""
    return _from_stack(rig, plan, "mailcow", "mailcow")


def mailinabox(rig, plan):
    """the same from Mail-in-a-Box"""
    return _from_stack(rig, plan, "mailinabox", "Mail-in-a-Box")


def _from_stack(outer, plan, profile, title):
    with outer.apart(StackLab) as rig:
        receiver = rig.new_receiver(NEAR, {FAR: [FAR]})
        rig.lab.dns.set(LEGACY, "MX", f"10 {receiver.host.hostname}.")
        on, off = (_start(rig, profile, name) for name in ("on", "off"))
        on.switch_on()
        on.configure(**rig.defaults)
        rig.discover(on, FAR)

        def send(route, count):
            host, to = route.sender, recipients_at([route.domain] * count)
            login = {"source": OUTSIDE, "port": 587, "tls": True, "user": author(host)}
            return rig.measure(route, count, lambda: in_sessions(host, to, **login))

        routes = {k: Route(host, receiver, LEGACY, SMTP) for k, host in ((ON, on), (OFF, off))}
        rate = rates(throughput(rig, routes, plan, 400, send, settled=False))
        yield Result(f"{title}: throughput to a domain without IDMX", *rate.values())
        routes = {k: Route(host, receiver, FAR, k) for k, host in ((IDMX, on), (SMTP, off))}
        rate = rates(throughput(rig, routes, plan.brief(), 400, send))
        yield Result(f"{title}: throughput, 50 ms round trip", *rate.values())


def _start(rig, profile, name):
    stack = rig.lab.stack(profile, f"{profile}-{name}.test")
    stack.postconf(in_flow_delay=0)
    stack.reload_postfix()
    return stack

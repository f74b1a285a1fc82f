"""The row on a whole mail server, with its tables, filters and logins."""

from tests.lab import OUTSIDE
from tests.lab.stacks import StackLab
from tools.bench.clients import author, in_sessions, recipients_at
from tools.bench.other_mail import OFF, ON
from tools.bench.results import Result, rates
from tools.bench.rig import FAR, IDMX, LEGACY, NEAR, SMTP, Route
from tools.bench.speed import throughput


def mailcow(outer, plan):
    """throughput from mailcow: without IDMX, and by IDMX with a round trip of 50 ms"""
    with outer.apart(StackLab) as rig:
        receiver = rig.new_receiver(NEAR, {FAR: [FAR]})
        rig.lab.dns.set(LEGACY, "MX", f"10 {receiver.host.hostname}.")
        on, off = (_start(rig, name) for name in ("on", "off"))
        on.switch_on()
        on.configure(**rig.defaults)
        rig.discover(on, FAR)

        def send(route, count):
            host, to = route.sender, recipients_at([route.domain] * count)
            login = {"source": OUTSIDE, "port": 587, "tls": True, "user": author(host)}
            return rig.measure(route, count, lambda: in_sessions(host, to, **login))

        routes = {k: Route(host, receiver, LEGACY, SMTP) for k, host in ((ON, on), (OFF, off))}
        rate = rates(throughput(rig, routes, plan, 400, send, settled=False))
        yield Result("mailcow: throughput to a domain without IDMX", *rate.values())
        routes = {k: Route(host, receiver, FAR, k) for k, host in ((IDMX, on), (SMTP, off))}
        rate = rates(throughput(rig, routes, plan.brief(), 400, send))
        yield Result("mailcow: throughput, 50 ms round trip", *rate.values())


def _start(rig, name):
    stack = rig.lab.stack("mailcow", f"mailcow-{name}.test")
    stack.postconf(in_flow_delay=0)
    stack.reload_postfix()
    return stack

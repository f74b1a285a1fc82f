"""Whether the milter sees all that Postfix does to mail that is submitted on a port."""

from dataclasses import dataclass

from idmx_milter.postfix import hold_reasons
from idmx_milter.postfix.snapshot import PostfixSnapshot
from idmx_milter.postfix.syntax import Service
from idmx_milter.postfix.threads import ask_tables
from idmx_milter.runtime.caches import LookupCache

_RECHECK = 10  # an earlier milter can change without any file of Postfix changing


@dataclass(frozen=True)
class Port:
    """The smtpd services that may be listening there."""

    clear: bool  # none of them has a step that we cannot see
    rewriting: list[Service]  # those with tables that may change an address


class PortChecks:
    def __init__(self) -> None:
        self._ports = LookupCache(_look_up)

    async def check(self, postfix: PostfixSnapshot, number: int | None) -> Port:
        return await self._ports.get((postfix, number))

    def held(self, postfix: PostfixSnapshot) -> frozenset[int | None]:
        known = self._ports.items()
        return frozenset(n for (seen, n), port in known if seen is postfix and not port.clear)


async def _look_up(key: tuple[PostfixSnapshot, int | None]) -> tuple[Port, float]:
    postfix, number = key

    def check() -> Port:
        services = hold_reasons.submission_services(postfix.settings, number)
        held = any(next(hold_reasons.reasons_for(postfix, service), None) for service in services)
        rewriting = [service for service in services if hold_reasons.may_rewrite(postfix, service)]
        return Port(bool(services) and not held, rewriting)

    return await ask_tables(check), _RECHECK

"""Runs a message's deliveries side by side, for as long as Postfix can wait."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from idmx_milter.outbound.delivery.faults import LocalFaults
from idmx_milter.outbound.delivery.runner import Report, Runner
from idmx_milter.outbound.message.mail import Address, Mail
from idmx_milter.protocol.domain import Domain

Reports = dict[Domain, Report]
Recipients = Mapping[Domain, Sequence[Address]]
_UNDER_WAY = "the IDMX attempt for {} is still under way"
_STOPPING = "postfix-idmx is stopping"


@dataclass(eq=False, slots=True)
class _Waiter:
    by_domain: Recipients
    answer: Callable[[Reports], None]
    reports: Reports = field(default_factory=dict)
    ended: int = 0  # of its domains' runs
    deadline: asyncio.TimerHandle = field(init=False)


class Dispatcher:
    def __init__(self, runner: Runner, faults: LocalFaults) -> None:
        self.confirm = runner.confirm
        self._runner = runner
        self._faults = faults
        self._running: dict[asyncio.Task[None] | None, Domain] = {}
        self._waiters: set[_Waiter] = set()
        self._closed = False

    def is_delivering_to(self, domain: Domain) -> bool:
        return domain in self._running.values()

    def start(
        self,
        mail: Mail,
        by_domain: Recipients,
        patience: float,
        answer: Callable[[Reports], None],
        postfix_listens: Callable[[], bool] = lambda: True,
    ) -> None:
        """Calls `answer` once, later. Work that outlasts `patience` goes on, for the ledger."""
        waiter, loop = _Waiter(by_domain, answer), asyncio.get_running_loop()
        waiter.deadline = loop.call_later(patience, self._release, waiter)
        self._waiters.add(waiter)
        if self._closed or not by_domain:
            loop.call_soon(self._release, waiter, "4.3.2", _STOPPING)
            return

        def awaited() -> bool:
            return waiter in self._waiters and postfix_listens()

        for domain in by_domain:
            self._running[asyncio.create_task(self._run(mail, domain, waiter, awaited))] = domain

    async def deliver(self, mail: Mail, by_domain: Recipients, patience: float) -> Reports:
        reports: asyncio.Future[Reports] = asyncio.get_running_loop().create_future()
        self.start(mail, by_domain, patience, reports.set_result)
        return await asyncio.shield(reports)

    async def drain(self, timeout: float) -> None:
        """Lets those under way end, and starts no more."""
        self._closed, deadline = True, time.monotonic() + timeout
        while self._running and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    async def _run(
        self, mail: Mail, domain: Domain, waiter: _Waiter, awaited: Callable[[], bool]
    ) -> None:
        addresses = list({address.name: address for address in waiter.by_domain[domain]}.values())
        try:
            report = await self._runner.run(mail, domain, addresses, awaited)
        except Exception as error:
            text = self._faults.defer(mail, error)
            report = Report.deferring(addresses, "4.3.0", text)
        finally:
            del self._running[asyncio.current_task()]
            waiter.ended += 1
            if waiter.ended == len(waiter.by_domain):
                mail.content.body.close()  # an error's traceback would hold it for long
        if report:
            waiter.reports[domain] = report
        if len(waiter.reports) == len(waiter.by_domain):
            self._release(waiter)

    def _release(self, waiter: _Waiter, dsn: str = "4.4.5", text: str = _UNDER_WAY) -> None:
        if waiter in self._waiters:
            self._waiters.remove(waiter)
            waiter.deadline.cancel()
            waiter.answer(
                {
                    domain: waiter.reports.get(domain)
                    or Report.deferring(addresses, dsn, text.format(domain))
                    for domain, addresses in waiter.by_domain.items()
                }
            )

"""Runs a message's deliveries side by side, for as long as Postfix can wait."""

import asyncio
from collections.abc import Callable, Mapping, Sequence

from idmx_milter.outbound.delivery.runner import Report, Runner
from idmx_milter.outbound.faults import LocalFaults
from idmx_milter.outbound.message.mail import Address, Mail
from idmx_milter.protocol.domain import Domain


class Dispatcher:
    def __init__(self, runner: Runner, faults: LocalFaults) -> None:
        self.confirm = runner.confirm
        self._runner = runner
        self._faults = faults
        self._running: dict[asyncio.Task[Report], Domain] = {}
        self._closed = False

    def is_delivering_to(self, domain: Domain) -> bool:
        return domain in self._running.values()

    async def deliver(
        self,
        mail: Mail,
        by_domain: Mapping[Domain, Sequence[Address]],
        patience: float,
        postfix_listens: Callable[[], bool] = lambda: True,
    ) -> dict[Domain, Report]:
        """Never fails. Work that outlasts `patience` goes on, and the ledger keeps its result."""
        if self._closed or not by_domain:
            stopping = "postfix-idmx is stopping"
            return {d: Report.deferring(to, "4.3.2", stopping) for d, to in by_domain.items()}
        waiting = True

        def awaited() -> bool:
            return waiting and postfix_listens()

        runs = {d: self._start(mail, d, addresses, awaited) for d, addresses in by_domain.items()}
        await asyncio.wait(runs.values(), timeout=patience)
        waiting = False
        return {
            domain: run.result()
            if run.done() and run.result().recipients
            else Report.deferring(
                by_domain[domain], "4.4.5", f"the IDMX attempt for {domain} is still under way"
            )
            for domain, run in runs.items()
        }

    async def drain(self, timeout: float) -> None:
        """Lets those under way end, and starts no more."""
        self._closed = True
        if self._running:
            await asyncio.wait(self._running, timeout=timeout)

    def _start(
        self, mail: Mail, domain: Domain, addresses: Sequence[Address], awaited: Callable[[], bool]
    ) -> "asyncio.Task[Report]":
        distinct = list({address.name: address for address in addresses}.values())

        async def run() -> Report:
            try:
                return await self._runner.run(mail, domain, distinct, awaited)
            except Exception as error:
                text = self._faults.report(mail.identity.queue_id, error)
                return Report.deferring(distinct, "4.3.0", text)
            finally:
                del self._running[task]

        task = asyncio.create_task(run())
        self._running[task] = domain
        return task

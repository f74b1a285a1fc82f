"""All that follows from config.toml and Postfix's settings. A change makes a new one."""

import asyncio
import logging
from collections.abc import Callable

from idmx_milter.config.model import Config, Inbound, Limits
from idmx_milter.inbound.authserv import authserv_ids
from idmx_milter.inbound.inject.choice import make_injector, postfix_problem, size_limit
from idmx_milter.inbound.inject.copies import HEADROOM
from idmx_milter.inbound.inject.judge import judging_problem, trust_problem
from idmx_milter.inbound.inject.result_keeper import ResultKeeper
from idmx_milter.inbound.served import Departures
from idmx_milter.postfix import wiring_faults
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.protocol.capabilities import MESSAGE_SIZE_FLOOR, Capabilities
from idmx_milter.runtime.errors import OperatorError
from idmx_milter.runtime.maillog import start_logging
from idmx_milter.runtime.stamps import Stamps, stamps_of

log = logging.getLogger(__name__)


class BridgeContext:
    def __init__(self, config: Config, settings: Settings, keeper: ResultKeeper) -> None:
        self.config, self.inbound = config, inbound_of(config)
        self.spool_directory = config.inbound_dir
        self.injector = make_injector(config, self.inbound, settings, keeper)
        myhostname = settings["myhostname"].lower()
        self.authserv_ids = {*authserv_ids(self.inbound, settings), myhostname}
        hosts = [authority.partition(":")[0] for authority in self.inbound.hostnames]
        self.departures = Departures([*hosts, myhostname])
        self.capabilities = Capabilities(
            max_message_size=largest_body(self.inbound.limits, settings),
            max_recipients=self.inbound.limits.max_recipients,
            discovery_pin_max_age=self.inbound.pin_max_age,
            abuse_contact=self.inbound.abuse_contact,
        )


class LiveContext:
    """Follows Postfix's files, so that no request is judged by settings that have gone."""

    def __init__(self, config: Config, keeper: ResultKeeper) -> None:
        self._postfix, self._keeper = Postfix(config.postfix_dir), keeper
        self._files = [config.postfix_dir / name for name in ("main.cf", "master.cf")]
        self._lock = asyncio.Lock()
        stamps, settings = stamps_of(self._files), self._postfix.settings()
        start_logging("bridge", settings["myhostname"], settings.postlog_socket)
        self.queue_directory = settings.queue_directory
        self._adopt(self._checked(config, settings), settings, stamps)

    async def current(self) -> BridgeContext:
        """Raises OperatorError if Postfix's files cannot be read."""
        if stamps_of(self._files) != self._stamps:
            async with self._lock:
                if stamps_of(self._files) != self._stamps:
                    stamps, settings = await self._read()
                    context = BridgeContext(self.last.config, settings, self._keeper)
                    self._adopt(context, settings, stamps)
        return self.last

    async def reload(self, config: Config, before: Callable[[], None]) -> None:
        """`before` may refuse by raising. Then, as after any OperatorError, nothing changes."""
        async with self._lock:
            stamps, settings = await self._read()
            context = self._checked(config, settings)
            before()
            self._adopt(context, settings, stamps)

    def _adopt(self, context: BridgeContext, settings: Settings, stamps: Stamps) -> None:
        """Also says what is wrong with the wiring."""
        self.last: BridgeContext = context
        self._stamps: Stamps = stamps
        lost = wiring_faults.lost_services(self._postfix.config_dir, settings)
        problem = (
            postfix_problem(context.inbound, settings)
            or judging_problem(self._postfix, settings)
            or trust_problem(self._postfix, settings, context.inbound)
            or next((f"master.cf lacks {n}" for n in lost if names.INBOUND_SMTPD in n), None)
        )
        wiring_faults.publish({"bridge": problem})
        if problem:
            log.warning("%s", problem)

    async def _read(self) -> tuple[Stamps, Settings]:
        return stamps_of(self._files), await asyncio.to_thread(self._postfix.settings)

    def _checked(self, config: Config, settings: Settings) -> BridgeContext:
        if problem := postfix_problem(inbound_of(config), settings):
            raise OperatorError(problem)
        return BridgeContext(config, settings, self._keeper)


def inbound_of(config: Config) -> Inbound:
    if config.inbound is None:
        raise OperatorError(f"{config.path} has no [inbound] table, so there is nothing to receive")
    return config.inbound


def largest_body(limits: Limits, settings: Settings) -> int:
    bounds = [limits.spool_size // 2]
    if limits.max_message_size:
        bounds.append(limits.max_message_size)
    if postfix_limit := size_limit(settings):
        bounds.append(postfix_limit - HEADROOM)
    return max(min(bounds), MESSAGE_SIZE_FLOOR)

"""The socketmap server."""

import asyncio
import logging
import os
from typing import cast

from prometheus_client import Counter

from idmx_milter.config.load import reload_config, require_sending
from idmx_milter.config.model import Config
from idmx_milter.postfix import names
from idmx_milter.postfix.instance import Postfix
from idmx_milter.runtime.daemon import Daemon, listen_for_postfix, only_instance
from idmx_milter.runtime.maillog import start_logging
from idmx_milter.runtime.metrics import serve_metrics
from policy_service import netstring
from policy_service.answers import Answers
from policy_service.deadline import die_when_hung

log = logging.getLogger(__name__)

_LOOKUPS = Counter("idmx_policy_lookups", "Transport lookups by their answer", ["answer"])


class _Connection(asyncio.Protocol):
    def __init__(self, answers: Answers) -> None:
        self._answers = answers
        self._parser = netstring.NetstringParser()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            for request in self._parser.feed(data):
                answer = self._answers.answer(request)
                self._transport.write(netstring.encode(answer.encode()))
                _LOOKUPS.labels(answer.partition(" ")[0].lower()).inc()
        except netstring.NetstringError as error:
            log.warning("closing a connection that does not speak socketmap: %s", error)
            self._transport.close()

    def pause_writing(self) -> None:
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._transport.resume_reading()


async def run_policy(config: Config) -> None:
    daemon = Daemon(config.path, config.testing)
    require_sending(config)
    settings = Postfix(config.postfix_dir).settings()
    socket = settings.queue_directory / names.POLICY_SOCKET
    with only_instance(settings.socket_directory, "policy"):
        start_logging("policy", settings["myhostname"], settings.postlog_socket)
        serve_metrics(config.metrics, "policy")
        answers = Answers(config)
        server = await asyncio.get_running_loop().create_unix_server(
            lambda: _Connection(answers), sock=listen_for_postfix(socket), backlog=1024
        )

        async def reload() -> None:
            require_sending(new := reload_config(config))
            if new.outbound.rollout != answers.rollout:
                socket.touch()  # tells the milter that Postfix may have cached older answers
            answers.rollout = new.outbound.rollout

        if "WATCHDOG_USEC" not in os.environ:
            die_when_hung()
        await daemon.serve(reload)
        server.close()

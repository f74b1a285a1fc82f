"""The socketmap server."""

import asyncio
import logging
import os
from typing import cast

from prometheus_client import Counter

from idmx_milter.config.load import reload_config, require_sending
from idmx_milter.config.model import Config
from idmx_milter.discovery import table_file
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.runtime.caches import TtlCache
from idmx_milter.runtime.daemon import Daemon, listen_for_postfix, only_instance
from idmx_milter.runtime.errors import OperatorError
from idmx_milter.runtime.maillog import start_logging
from idmx_milter.runtime.metrics import serve_metrics
from policy_service import netstring
from policy_service.answers import Answers
from policy_service.deadline import die_when_hung

log = logging.getLogger(__name__)

_LOOKUPS = Counter("idmx_policy_lookups", "Transport lookups by their answer", ["answer"])
_FOUND = _LOOKUPS.labels("ok")
_REUSED_FOR = 0.1  # Postfix itself reuses an answer for 30 seconds


class _Connection(asyncio.Protocol):
    def __init__(self, answers: Answers, routed: TtlCache[bytes, bytes]) -> None:
        self._answers = answers
        self._routed = routed
        self._parser = netstring.NetstringParser()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            for request in self._parser.feed(data):
                if framed := self._routed.get(request):
                    _FOUND.inc()
                else:
                    framed = self._look_up(request)
                self._transport.write(framed)
        except netstring.NetstringError as error:
            log.warning("closing a connection that does not speak socketmap: %s", error)
            self._transport.close()

    def _look_up(self, request: bytes) -> bytes:
        answer = self._answers.answer(request)
        framed, kind = netstring.encode(answer.encode()), answer.partition(" ")[0].lower()
        _LOOKUPS.labels(kind).inc()
        if kind == "ok":
            self._routed.set(request, framed, _REUSED_FOR)
        return framed

    def pause_writing(self) -> None:
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._transport.resume_reading()


async def run_policy(config: Config) -> None:
    daemon = Daemon(config.path, config.testing)
    require_sending(config)
    postfix = Postfix(config.postfix_dir)
    settings = postfix.settings()
    socket = settings.queue_directory / names.POLICY_SOCKET
    with only_instance(settings.socket_directory, "policy"):
        start_logging("policy", settings["myhostname"], settings.postlog_socket)
        serve_metrics(config.metrics, "policy")
        answers, routed = Answers(config), TtlCache[bytes, bytes]()
        server = await asyncio.get_running_loop().create_unix_server(
            lambda: _Connection(answers, routed), sock=listen_for_postfix(socket), backlog=1024
        )
        try:  # while we were away, lookups may have failed
            await asyncio.to_thread(table_file.restart_readers, postfix, settings)
        except (OperatorError, OSError) as error:
            log.warning("run 'postfix reload', as smtpd may remember failed lookups: %s", error)

        async def reload() -> None:
            require_sending(new := reload_config(config))
            if new.outbound.rollout != answers.rollout:
                socket.touch()  # tells the milter that Postfix may have cached older answers
            answers.rollout = new.outbound.rollout
            routed.clear()

        if "WATCHDOG_USEC" not in os.environ:
            die_when_hung()
        await daemon.serve(reload)
        server.close()

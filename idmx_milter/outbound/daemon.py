"""The `milter` process: both doors, the engine behind them, and its chores."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Awaitable, Callable

from idmx_milter.config.load import reload_config, require_sending
from idmx_milter.config.model import Config
from idmx_milter.discovery.discovery import Discovery
from idmx_milter.discovery.upkeep import Upkeep
from idmx_milter.net.https import Https
from idmx_milter.outbound import counts
from idmx_milter.outbound.delivery.engine import Engine
from idmx_milter.outbound.lmtp.lanes import make_lanes
from idmx_milter.outbound.lmtp.session import LmtpSession
from idmx_milter.outbound.milter.callbacks import Milter
from idmx_milter.outbound.queue_sync import Keeper
from idmx_milter.outbound.signers import Signers
from idmx_milter.postfix import names
from idmx_milter.postfix.instance import Postfix
from idmx_milter.postfix.snapshot import SnapshotWatcher
from idmx_milter.runtime.daemon import Daemon, listen_for_postfix, only_instance
from idmx_milter.runtime.errors import OperatorError
from idmx_milter.runtime.maillog import start_logging
from idmx_milter.runtime.metrics import serve_metrics
from idmx_milter.runtime.spool import CHUNK

log = logging.getLogger(__name__)

DRAIN_TIMEOUT = 20
_REPEAT_WARNING = 300


async def run_sender(config: Config) -> int:
    daemon = Daemon(config.path, config.testing)
    watcher = SnapshotWatcher(Postfix(config.postfix_dir))
    settings = watcher.snapshot.settings
    require_sending(config)
    with only_instance(settings.socket_directory, "milter"):
        start_logging("milter", settings["myhostname"], settings.postlog_socket)
        discovery = Discovery(config, watcher)
        engine = Engine(config, discovery)
        serve_metrics(config.metrics, "milter")
        make_lanes(settings.queue_directory)
        transport = await asyncio.start_unix_server(
            lambda reader, writer: LmtpSession(engine, reader, writer).serve(),
            sock=listen_for_postfix(settings.queue_directory / names.LMTP_SOCKET),
            limit=CHUNK,
            backlog=1024,
        )
        milter, failed = Milter(engine), asyncio.Event()

        def milter_ended() -> None:
            log.error("libmilter has stopped")
            failed.set()
            daemon.stop()

        async def reload() -> None:
            require_sending(new := reload_config(config))
            signers, https = Signers(new, discovery.cache), Https(new.outbound.ca_file)
            discovery.reconfigure(new, https)
            engine.reconfigure(new, signers)
            milter.scout.forget()

        milter.start(settings.queue_directory / names.MILTER_SOCKET, milter_ended)
        chores = _start_chores(engine)
        await daemon.serve(reload)
        milter.accepting = False
        transport.close()
        for chore in chores:
            chore.cancel()
        await engine.drain(DRAIN_TIMEOUT)
        await asyncio.sleep(0.1)  # for the doors to pass the last results on
        await engine.counts.flush()
        await engine.ledger.database.close()
    return int(failed.is_set())


def _start_chores(engine: Engine) -> "list[asyncio.Task[None]]":
    discovery = engine.discovery
    upkeep = Upkeep(discovery, engine.has_unfinished)
    keeper = Keeper(engine, discovery.watcher.postfix)

    async def count_routes() -> None:
        query = "SELECT count(*) FROM routes WHERE valid_until > ?"
        counts.ROUTES.set(discovery.database.reader.execute(query, [time.time()]).fetchone()[0])

    every = [
        (upkeep.review, 0.5),
        (upkeep.refresh, 0.5),
        (upkeep.look_up_named, 0.5),
        (upkeep.reconcile, 3600),
        (engine.trust.watch, 0.5),
        (keeper.wake, 0.2),
        (keeper.survey, 0.5),
        (engine.ledger.save_leftovers, 1),
        (engine.counts.flush, 1),
        (count_routes, 15),
    ]
    return [asyncio.create_task(_repeat(chore, pause)) for chore, pause in every]


async def _repeat(chore: Callable[[], Awaitable[None]], pause: float) -> None:
    warned_at = 0.0
    while True:
        try:
            await chore()
        except Exception as error:
            if time.time() - warned_at > _REPEAT_WARNING:
                warned_at = time.time()
                expected = isinstance(error, OperatorError | OSError | sqlite3.Error)
                log.warning("%s: %s", chore.__name__, error, exc_info=not expected)
            await asyncio.sleep(2)
        else:
            await asyncio.sleep(pause)

"""The `policy` process. Another may be started beside it, and takes over without a gap."""

import asyncio
import functools
import logging
import time
from collections.abc import Callable
from pathlib import Path

from idmx_milter.config.live import LiveConfig
from idmx_milter.config.load import reload_config, require_sending
from idmx_milter.config.model import Config
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.protocol.domain import Domain, typed_domain
from idmx_milter.runtime.chores import Chores
from idmx_milter.runtime.daemon import Daemon, listen_for_postfix, require_directory
from idmx_milter.runtime.deadline import die_when_hung
from idmx_milter.runtime.errors import Fatal
from idmx_milter.runtime.maillog import start_logging
from idmx_milter.runtime.stamps import inode_of
from policy_service.follower import Follower
from policy_service.memcache import Connection
from policy_service.table import Table

log = logging.getLogger(__name__)

_LONGEST_HANG = 2  # each lookup costs the queue manager a second meanwhile
_LEAVE_WITHIN = 1


async def run_policy(config: Config) -> None:
    daemon, live, table = Daemon(config.path, config.testing), LiveConfig(config), Table()
    require_sending(config)
    settings = Postfix(config.postfix_dir).settings()
    require_directory(settings.socket_directory)
    start_logging("policy", settings["myhostname"], settings.postlog_socket)
    follower, chores = Follower(live, settings.queue_directory / names.FEED_SOCKET, table), Chores()
    chores.every(0, "following the milter", follower.run)
    await follower.is_ready.wait()
    path, connections = settings.queue_directory / names.POLICY_SOCKET, set[Connection]()
    route = functools.partial(_route, table, follower, _start_counting(config, chores))
    server = await asyncio.get_running_loop().create_unix_server(
        functools.partial(Connection, route, connections),
        sock=listen_for_postfix(path),
        backlog=1024,
    )
    chores.every(0.5, "our socket", functools.partial(_give_way, daemon, path, inode_of(path)))

    async def reload() -> None:
        require_sending(new := await asyncio.to_thread(reload_config, config))
        live.current = new

    die_when_hung(_LONGEST_HANG)
    await daemon.serve(reload)
    chores.cancel()
    server.close()
    for connection in list(connections):
        connection.leave()
    deadline = time.monotonic() + _LEAVE_WITHIN
    while connections and time.monotonic() < deadline:
        await asyncio.sleep(0.01)


def _start_counting(config: Config, chores: Chores) -> Callable[[bool], None]:
    if not config.metrics:
        return lambda found: None
    from policy_service import metrics  # its library would add a fifth to our memory

    chores.every(3600, "metrics", functools.partial(metrics.serve, config.metrics))
    return metrics.count


def _route(
    table: Table, follower: Follower, count: Callable[[bool], None], key: str, addresses: list[str]
) -> str | None:
    if not (domain := _domain(key)):
        return None
    count(found := table.routes(domain, addresses))
    if found:
        return names.route_for(domain)
    follower.tell_of(domain)
    return None


@functools.lru_cache(4096)
def _domain(key: str) -> Domain | None:
    try:
        return typed_domain(key) if "." in key else None
    except ValueError:
        return None


async def _give_way(daemon: Daemon, path: Path, ours: int | None) -> None:
    if (found := inode_of(path)) is None:
        raise Fatal(f"{path} was deleted")
    if found != ours:
        daemon.stop()

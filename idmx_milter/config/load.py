"""Reads and validates the configuration file."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

from idmx_milter.config import values
from idmx_milter.config.inbound import read_inbound
from idmx_milter.config.model import (
    WILDCARD,
    Config,
    KeyFile,
    Outbound,
    Rollout,
    Signing,
    SigningTables,
)
from idmx_milter.config.table import Table
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.key_id import KeyId
from idmx_milter.protocol.schedule import Schedule
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.errors import OperatorError

DEFAULT_PATH = Path("/etc/postfix-idmx/config.toml")
MAX_FILE_SIZE = 4 * 1024 * 1024
QMGR_ANSWER_CACHE = 30  # seconds for which the queue manager reuses its last transport lookup
REQUEST_TIMEOUT = 60
WAIT_ALLOWANCE = 0.3
LONGEST_WAIT = 2
MILTER_GRACE = 10
_FIXED_AT_START = ("state_dir", "postfix_dir", "metrics")
_DOMAINS = values.list_of(values.domain)


def load_config(path: Path) -> Config:
    return parse_config(read_config_text(path), path)


def reload_config(running: Config) -> Config:
    config = load_config(running.path)
    if any(getattr(config, name) != getattr(running, name) for name in _FIXED_AT_START):
        raise OperatorError("state_dir, [postfix] and [metrics] need a restart")
    return config


def require_sending(config: Config) -> None:
    """Also on reload, where an emptied file must not pass for one of defaults."""
    if not config.signing:
        raise OperatorError(f'{config.path}: sending needs a [signing."DOMAIN"] table')


def read_config_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_SIZE + 1)
    except FileNotFoundError:
        raise OperatorError(f"{path}: no such file; 'postfix-idmx setup' writes one") from None
    except OSError as error:
        raise OperatorError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise OperatorError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_FILE_SIZE:
        raise OperatorError(f"{path}: larger than {MAX_FILE_SIZE // 2**20} MiB")
    return text


def parse_config(text: str, path: Path) -> Config:
    path = path.absolute()
    try:
        top = Table(path, "", tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        raise OperatorError(f"{path}: not valid TOML: {error}") from None

    def section(name: str) -> Table:
        return top.table(name) or Table(path, name, {})

    state_dir = top.get("state_dir", top.path, Path("/var/lib/postfix-idmx"))
    if re.search(r"[\s,{}$]", str(state_dir)):
        raise top.error("state_dir", "main.cf cannot name a path with a space or any of , { } $")
    postfix, outbound = section("postfix"), section("outbound")
    inbound, metrics, testing = top.table("inbound"), top.table("metrics"), top.table("testing")
    signing = top.get("signing", lambda content: _signing(path, content), SigningTables({}))
    top.finish()
    config = Config(
        path=path,
        state_dir=state_dir,
        postfix_dir=postfix.get("config_dir", postfix.path, Path("/etc/postfix")),
        signing=signing,
        outbound=_outbound(outbound, testing or Table(path, "testing", {})),
        inbound=read_inbound(inbound) if inbound else None,
        metrics=metrics.require("listen", values.listen) if metrics else None,
        testing=testing is not None,
    )
    for table in filter(None, (postfix, outbound, metrics, testing)):
        table.finish()
    return config


def _outbound(table: Table, testing: Table) -> Outbound:
    usual = Schedule()
    window = table.get("fallback_window", _fallback_window, usual.fallback_window)
    first_retry = testing.get("first_retry", _positive_duration, usual.first_retry)
    return Outbound(
        rollout=_rollout(table),
        direct=table.get("direct", values.choice("auto", "off"), "auto") == "auto",
        direct_despite=frozenset(table.get("direct_despite", values.list_of(values.text), ())),
        despite_tls_policy=frozenset(table.get("despite_tls_policy", _DOMAINS, ())),
        override_relayhost=table.get("override_relayhost", values.boolean, False),
        strangers=table.get("strangers", values.list_of(values.network), ()),
        allow_networks=table.get("allow_networks", values.list_of(values.network), ()),
        ca_file=table.get("ca_file", table.path, None),
        schedule=Schedule(
            first_retry=first_retry,
            longest_delay=first_retry * usual.longest_delay / usual.first_retry,
            fallback_window=testing.get("fallback_window", _positive_duration, window),
            give_up=testing.get("give_up", _positive_duration, usual.give_up),
        ),
        route_settle=testing.get("route_settle", values.duration, QMGR_ANSWER_CACHE),
        request_timeout=testing.get("request_timeout", _positive_duration, REQUEST_TIMEOUT),
        longest_wait=testing.get("longest_wait", _positive_duration, LONGEST_WAIT),
        milter_grace=testing.get("milter_grace", values.duration, MILTER_GRACE),
        wait_allowance=testing.get("wait_allowance", values.duration, WAIT_ALLOWANCE),
    )


def _rollout(table: Table) -> Rollout:
    rollout = Rollout(
        mode=table.get("mode", values.choice("off", "observe", "on"), "on"),
        only=frozenset(table.get("only", _DOMAINS, ())),
        never=frozenset(table.get("never", _DOMAINS, ())),
        percent=table.get("percent", values.integer(0, 100), 100),
        required=frozenset(table.get("require", _DOMAINS, ())),
    )
    if both := rollout.required & rollout.never:
        raise table.error("require", f"names {min(both)}, which outbound.never keeps on SMTP")
    if rollout.required and rollout.mode != "on":
        cause = f'outbound.mode = "{rollout.mode}" sends all mail by SMTP'
        raise table.error("require", f"names {min(rollout.required)}, but {cause}")
    return rollout


def _fallback_window(value: object) -> float:
    if not 3600 <= (seconds := values.duration(value)) <= 4 * 3600:
        raise ValueError('IDMX allows "1h" to "4h"')
    return seconds


def _positive_duration(value: object) -> float:
    if not (seconds := values.duration(value)):
        raise ValueError("must be longer than zero")
    return seconds


def _signing(path: Path, content: object) -> SigningTables:
    signing: dict[Domain, Signing] = {}
    for name, settings in signing_tables(content):
        table = Table(path, f'signing."{sanitize(name)}"', settings)
        try:
            domain = values.signing_name(name)
        except ValueError as error:
            raise table.error("", str(error)) from None
        if domain in signing:
            raise table.error("", f"{domain} has two tables")
        current = _key_file(table, domain, "", "s1")
        assert current is not None
        signing[domain] = Signing(current, _key_file(table, domain, "previous_", None))
        table.finish()
    wildcard = signing.pop(WILDCARD, None)
    return SigningTables(signing, wildcard)


def signing_tables(content: object, prefix: str = "") -> Iterator[tuple[str, dict[str, object]]]:
    """Each domain's table. Without quotes, [signing.example.org] arrives as nested tables."""
    if not isinstance(content, dict):
        raise ValueError('expected one table for each domain, such as [signing."example.org"]')
    nested = {name: value for name, value in content.items() if isinstance(value, dict)}
    if prefix and (not nested or len(nested) < len(content)):
        yield prefix.removesuffix("."), content
        return
    for name, value in content.items():
        yield from signing_tables(value, f"{prefix}{name}.")


def _key_file(table: Table, domain: Domain, prefix: str, selector: str | None) -> KeyFile | None:
    key_id = table.get(
        f"{prefix}selector",
        lambda value: KeyId(values.text(value).lower(), domain),
        KeyId(selector, domain) if selector else None,
    )
    path = table.get(f"{prefix}key", table.path, None)
    if key_id is None:
        if path:
            raise table.error(f"{prefix}selector", f"is required with {prefix}key")
        return None
    return KeyFile(key_id, path) if path else default_key_file(table.file, key_id)


def default_key_file(config_path: Path, key_id: KeyId) -> KeyFile:
    stem = "_hosted" if key_id.domain == WILDCARD else key_id.domain
    return KeyFile(key_id, config_path.parent / "keys" / f"{stem}.{key_id.selector}.pem")

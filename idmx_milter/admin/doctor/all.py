"""Which checks apply to a configuration, and in what order."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from idmx_milter.admin.doctor import injection, keys, receiving, sending, state, system, wiring
from idmx_milter.admin.doctor.finding import (
    RUN_SETUP,
    Check,
    Finding,
    Subject,
    completed,
    error,
    ok,
    warning,
)
from idmx_milter.config.load import load_config
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.runtime.errors import OperatorError

_ALWAYS: dict[str, Check] = {
    "postfix": system.postfix_runs,
    "wiring": wiring.wiring,
    "permissions": system.permissions,
}
_SENDING: dict[str, Check] = {
    "daemons": system.sockets,
    "state": state.state,
    "keys": keys.keys,
    "routing": sending.routing,
    "queue": sending.queue,
    "direct": sending.direct,
}
_RECEIVING: dict[str, Check] = {
    "bridge": receiving.bridge,
    "injection": injection.injection,
    "certificate": receiving.certificate,
    "svcb": receiving.svcb,
    "restrictions": injection.restrictions,
}


def run_checks(path: Path) -> Iterator[Finding]:
    try:
        config = load_config(path)
        postfix = Postfix(config.postfix_dir)
        subject = Subject(config, postfix, postfix.settings())
    except OperatorError as failure:
        yield replace(
            error(str(failure), "the other checks can run once this is mended"), topic="config"
        )
        return
    checks: dict[str, Check] = {"config": _configuration, **_ALWAYS}
    checks |= (_SENDING if config.signing else {}) | (_RECEIVING if config.inbound else {})
    for topic, check in checks.items():
        yield from (replace(finding, topic=topic) for finding in completed(check, subject))


def _configuration(subject: Subject) -> Iterator[Finding]:
    config = subject.config
    if not config.signing and not config.inbound:
        yield error(f"{config.path} sets up neither sending nor receiving", RUN_SETUP)
    elif config.testing:
        yield warning("[testing] shortens the retry schedule", "remove it before real mail flows")
    else:
        yield ok(f"{config.path} is valid")

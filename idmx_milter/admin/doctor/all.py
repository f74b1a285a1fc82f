"""Which checks apply to a configuration, and in what order they report."""

import multiprocessing
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from idmx_milter.admin.doctor import (
    injection,
    keys,
    ports,
    receivers,
    receiving,
    sending,
    spf,
    state,
    strangers,
    svcb,
    system,
    wiring,
)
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
    "ports": ports.ports,
    "permissions": system.permissions,
}
_SENDING: dict[str, Check] = {
    "daemons": system.sockets,
    "state": state.state,
    "keys": keys.keys,
    "routing": sending.routing,
    "strangers": strangers.strangers,
    "spf": spf.spf,
    "receivers": receivers.receivers,
    "queue": sending.queue,
    "direct": sending.direct,
}
_RECEIVING: dict[str, Check] = {
    "bridge": receiving.bridge,
    "injection": injection.injection,
    "certificate": receiving.certificate,
    "svcb": svcb.svcb,
    "restrictions": injection.restrictions,
}


def run_checks(path: Path) -> Iterator[Finding]:
    try:
        config = load_config(path)
        postfix = Postfix(config.postfix_dir)
        subject = Subject(config, postfix, postfix.settings())
    except (OperatorError, OSError) as failure:
        yield replace(
            error(str(failure), "the other checks can run once this is mended"), topic="config"
        )
        return
    checks: dict[str, Check] = {"config": _configuration, **_ALWAYS}
    checks |= (_SENDING if config.signing else {}) | (_RECEIVING if config.inbound else {})
    running = {topic: _start(check, subject) for topic, check in checks.items()}
    for topic, answer in running.items():
        try:
            findings = answer.recv()
        except EOFError:
            findings = [error("this check ended without a result", "run doctor again")]
        yield from (replace(finding, topic=finding.topic or topic) for finding in findings)


def _start(check: Check, subject: Subject) -> Connection:
    """In a process of its own: checks wait side by side, and each may take another account."""
    context = multiprocessing.get_context("fork")
    answer, sender = context.Pipe(duplex=False)
    with sender:
        context.Process(target=lambda: sender.send(completed(check, subject))).start()
    return answer


def _configuration(subject: Subject) -> Iterator[Finding]:
    config = subject.config
    if not config.signing and not config.inbound:
        yield error(f"{config.path} sets up neither sending nor receiving", RUN_SETUP)
    elif config.testing:
        yield warning("[testing] shortens the retry schedule", "remove it before real mail flows")
    else:
        yield ok(f"{config.path} is valid")

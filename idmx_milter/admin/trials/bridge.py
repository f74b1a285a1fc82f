"""What would keep the bridge from starting, found by taking its own first steps."""

import os
from pathlib import Path

from idmx_milter.admin import accounts, certificate, systemd
from idmx_milter.config.model import Config, Inbound
from idmx_milter.inbound.http.certificate import load_pair
from idmx_milter.inbound.http.listener import listen_on
from idmx_milter.inbound.inject.choice import postfix_problem
from idmx_milter.inbound.store.base import StoreError
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.runtime.daemon import only_instance
from idmx_milter.runtime.errors import OperatorError


def start_obstacle(config: Config, wired: Settings) -> str | None:
    inbound = config.inbound
    assert inbound
    if os.geteuid() != 0:  # a dry run, without the rights for the rest
        return postfix_problem(inbound, wired)
    try:
        if certificate.is_borrowed(config) and not certificate.copy_path(config.path).exists():
            certificate.trusted_pair(config, wired)  # from which setup makes the copy
        else:
            accounts.call_as(accounts.BRIDGE, _load_certificate, inbound)
        _check_store(inbound)
    except OperatorError as failure:
        return str(failure)
    return listen_obstacle(config) or postfix_problem(inbound, wired)


def listen_obstacle(config: Config) -> str | None:
    assert config.inbound
    if isinstance(listen := config.inbound.listen, Path):
        usable = listen.parent.is_dir() or systemd.manages(config)  # the unit makes it
        return None if usable else f"inbound.listen: {listen.parent} is missing"
    try:
        listen_on(listen).close()
    except OperatorError as failure:
        return None if _is_running(config) else str(failure)
    return None


def _is_running(config: Config) -> bool:
    if not (config.inbound_dir / "bridge.lock").exists():  # root must not make it
        return False
    try:
        with only_instance(config.inbound_dir, "bridge"):
            return False
    except OperatorError:
        return True


def _load_certificate(inbound: Inbound) -> None:
    if inbound.certificate and inbound.private_key:
        load_pair(inbound.certificate, inbound.private_key)


def _check_store(inbound: Inbound) -> None:
    if not inbound.store:
        return
    from idmx_milter.inbound.store.redis_store import UnsafeStore, redis_fill

    try:
        redis_fill(inbound.store, inbound.store_persistence, inbound.limits.store_size)
    except UnsafeStore as failure:
        raise OperatorError(f"inbound.store: {failure}") from None
    except StoreError:
        pass  # the bridge starts without it, and answers 503 meanwhile

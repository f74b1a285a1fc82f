"""Brings the wiring up to date after an upgrade, if `setup` made it."""

from dataclasses import replace
from pathlib import Path

from idmx_milter.admin import undo
from idmx_milter.admin.border import close_border
from idmx_milter.admin.layout import make_directories
from idmx_milter.admin.leftovers import remove_leftovers
from idmx_milter.admin.trials.ports import apply_and_prove
from idmx_milter.admin.wiring import editor
from idmx_milter.admin.wiring.edits import Files
from idmx_milter.config.load import DEFAULT_PATH, load_config, parse_config
from idmx_milter.config.model import Config
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.runtime.errors import OperatorError


def upgrade(path: Path, dry_run: bool) -> None:
    """Whatever fails, Postfix is not left to depend on the daemons of an earlier release."""
    try:
        config = load_config(path)
    except OperatorError:
        if path == DEFAULT_PATH and not dry_run:
            defaults = parse_config("", path)
            remove_leftovers(defaults, Postfix(defaults.postfix_dir))
        raise
    postfix = Postfix(config.postfix_dir)
    try:
        if (postfix.config_dir / editor.RECORD_FILE).exists():
            _rewire(config, postfix, dry_run)
        if config.signing and not dry_run:
            close_border(config, postfix)
    finally:
        if not dry_run:
            remove_leftovers(config, postfix)


def _rewire(config: Config, postfix: Postfix, dry_run: bool) -> None:
    plan = editor.plan(postfix, config)
    if plan.was_sending != bool(config.signing):
        print(f"{config.path} has changed since Postfix was wired; run 'postfix-idmx setup'.")
        return
    wanted = undo.sparing_fallback(postfix, plan)
    if changes := editor.difference(plan.current, wanted):
        print("\n".join(changes))
    if dry_run:
        return
    make_directories(config, postfix, plan.settings)
    if changes:
        if config.signing and names.ROUTES_HOOK not in plan.current.main:
            plan = replace(plan, current=_resolver_first(postfix, plan.current, wanted))
        outcome = apply_and_prove(postfix, plan, wanted)
        print(f"\nPostfix is wired{outcome.value}.")


def _resolver_first(postfix: Postfix, current: Files, wanted: Files) -> Files:
    """A rewrite service that starts reads the new main.cf, even before the reload.

    Unless it is ours, the queue manager then finds no route, and sends mail in doubt by SMTP.
    """
    services = {service.key: service for service in current.services} | {
        service.key: service
        for service in wanted.services
        if service.options.get("rewrite_service_name", service.name).startswith(names.RESOLVER)
    }
    halfway = Files(current.main, tuple(services.values()))
    editor.apply(postfix, current, halfway, editor.read_record(postfix))
    return halfway

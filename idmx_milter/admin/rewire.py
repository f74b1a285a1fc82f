"""Brings the wiring up to date after an upgrade, if `setup` made it."""

from idmx_milter.admin import undo
from idmx_milter.admin.border import close_border
from idmx_milter.admin.layout import make_directories
from idmx_milter.admin.leftovers import remove_leftovers
from idmx_milter.admin.wiring import editor
from idmx_milter.config.model import Config
from idmx_milter.postfix.settings.instance import Postfix


def renew(config: Config, dry_run: bool) -> None:
    postfix = Postfix(config.postfix_dir)
    try:
        if (postfix.config_dir / editor.RECORD_FILE).exists():
            _rewire(config, postfix, dry_run)
    finally:
        if not dry_run:
            remove_leftovers(config, postfix)
    if config.signing and not dry_run:
        close_border(config, postfix)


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
        outcome = editor.apply(postfix, plan.current, wanted, plan.record)
        print(f"\nPostfix is wired{outcome.value}.")

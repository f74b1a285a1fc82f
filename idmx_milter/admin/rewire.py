"""Brings the wiring up to date after an upgrade, if `setup` made it."""

from idmx_milter.admin import undo
from idmx_milter.admin.border import close_border
from idmx_milter.admin.layout import make_directories
from idmx_milter.admin.wiring import editor
from idmx_milter.config.model import Config
from idmx_milter.postfix.settings.instance import Postfix


def renew(config: Config, dry_run: bool) -> None:
    postfix = Postfix(config.postfix_dir)
    if _wired_by_setup(postfix):
        plan = editor.plan(postfix, config)
        if plan.was_sending != bool(config.signing):
            print(f"{config.path} has changed since Postfix was wired; run 'postfix-idmx setup'.")
            return
        if not dry_run:
            make_directories(config, postfix, plan.settings)
        wanted = undo.sparing_fallback(postfix, plan)
        if changes := editor.difference(plan.current, wanted):
            print("\n".join(changes))
            if dry_run:
                return
            make_directories(config, postfix, plan.settings)
            outcome = editor.apply(postfix, plan.current, wanted, plan.record)
            print(f"\nPostfix is wired{outcome.value}.")
    if config.signing:
        close_border(config, postfix)


def _wired_by_setup(postfix: Postfix) -> bool:
    return (postfix.config_dir / editor.RECORD_FILE).exists()

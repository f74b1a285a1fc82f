"""What root does for the border."""

import time

from idmx_milter.admin.wiring import editor
from idmx_milter.admin.wiring.edits import Files
from idmx_milter.config.model import Config
from idmx_milter.postfix.border import rule as border_rule
from idmx_milter.postfix.border.gaps import Border
from idmx_milter.postfix.border.watch import read_record
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.instance import Postfix, PostfixError
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.sockets import listening_process

_MILTER_WAIT = 3


def cover_domains(config: Config) -> None:
    """Has Postfix mark strangers who use a new signing domain, and changes nothing else."""
    postfix = Postfix(config.postfix_dir)
    if not _wired_by_setup(postfix):
        print(f"\nIf you wire Postfix by hand, name each domain in {border_rule.DOMAINS}.")
        return
    plan = editor.plan(postfix, config)
    if border_rule.DOMAINS not in plan.current.main:
        return  # it does not send yet
    changed = {border_rule.DOMAINS: plan.wired.main[border_rule.DOMAINS]}
    wanted = Files({**plan.current.main, **changed}, plan.current.services)
    if editor.difference(plan.current, wanted):
        outcome = editor.apply(postfix, plan.current, wanted, editor.read_record(postfix))
        print(f"\nPostfix is wired{outcome.value}.")
        _await_milter(config, PostfixSnapshot(postfix))


def close_border(config: Config, postfix: Postfix) -> None:
    """Called once Postfix is wired for sending, whether or not anything has changed."""
    try:
        gaps = Border(PostfixSnapshot(postfix)).gaps
    except PostfixError as error:
        print(f"\nNothing is signed until Postfix's header checks can be read: {error}")
        return
    for gap in gaps:
        print(
            f"\nNothing is signed, so all mail goes by SMTP: {gap.cause}.\nTo mend: {gap.remedy}."
        )


def _wired_by_setup(postfix: Postfix) -> bool:
    return (postfix.config_dir / editor.RECORD_FILE).exists()


def _await_milter(config: Config, snapshot: PostfixSnapshot) -> None:
    """Mail that is queued before the milter has seen the change goes by SMTP."""
    if listening_process(snapshot.settings.queue_directory / names.LMTP_SOCKET):
        deadline = time.monotonic() + _MILTER_WAIT
        while not read_record(config.outbound_dir, snapshot) and time.monotonic() < deadline:
            time.sleep(0.05)

"""What root does for the border."""

import contextlib
import time
from dataclasses import replace

from idmx_milter.admin import accounts
from idmx_milter.config.model import Config
from idmx_milter.postfix.border import backlog, record
from idmx_milter.postfix.border.gaps import find_gaps
from idmx_milter.postfix.direct.header_checks import keeps_received
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.instance import Postfix, PostfixError
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.sockets import listening_process

_RELOAD_TIME = 0.25  # until Postfix's old processes take no more clients


def close_border(config: Config, postfix: Postfix) -> None:
    """Called once Postfix is wired for sending, whether or not anything has changed."""
    try:
        gaps = find_gaps(snapshot := PostfixSnapshot(postfix), config.outbound.strangers)
    except PostfixError as error:
        print(f"\nNothing is signed until Postfix's header checks can be read: {error}")
        return
    for gap in gaps:
        print(
            f"\nNothing is signed, so all mail goes by SMTP: {gap.cause}.\nTo mend: {gap.remedy}."
        )
    if not gaps and snapshot.settings.socket_directory.is_dir():
        _record_rule(snapshot)


def _record_rule(snapshot: PostfixSnapshot) -> None:
    settings, edition = snapshot.settings, record.edition_of(snapshot.postfix.config_dir)
    path = record.record_path(settings)
    known = accounts.call_as(accounts.SENDER, record.read_record, path)
    # A milter that runs follows the edits, and has removed the record if the rule was out.
    watched = listening_process(settings.queue_directory / names.LMTP_SOCKET)
    if known and known.by_setup and (watched or known.edition == edition):
        return
    if snapshot.header_checks_are_newer:
        snapshot.postfix.reload()
    time.sleep(_RELOAD_TIME)
    begun = record.begin(snapshot, edition, keeps_received(snapshot), by_setup=True)
    if begun.sessions:
        print(f"\nSigning starts when the {len(begun.sessions)} open SMTP session(s) have ended.")
    elif begun.backlog is None:
        with contextlib.suppress(PostfixError, OSError):  # the milter tries again, and tells
            begun = replace(begun, backlog=backlog.take(snapshot))
    accounts.call_as(accounts.SENDER, record.write_record, path, begun)

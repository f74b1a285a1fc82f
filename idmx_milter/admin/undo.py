"""`setup --undo`: takes IDMX out of Postfix without losing or stranding queued mail."""

import contextlib
import sqlite3
import time
from pathlib import Path

from idmx_milter.admin import keep, systemd
from idmx_milter.admin.container import switch
from idmx_milter.admin.leftovers import remove_leftovers
from idmx_milter.admin.wiring import editor, edits
from idmx_milter.admin.wiring.edits import Files
from idmx_milter.config.load import DEFAULT_PATH, load_config, parse_config
from idmx_milter.config.model import Config
from idmx_milter.outbound.delivery import schema
from idmx_milter.outbound.delivery.state import Delivery
from idmx_milter.postfix import queue
from idmx_milter.postfix.border.record import record_path
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.instance import Postfix, PostfixError, Reload
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.sockets import listening_process
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.database import open_read_only
from idmx_milter.runtime.errors import OperatorError

_FLUSH_WAIT = 20


def undo(path: Path, dry_run: bool) -> None:
    try:
        config = load_config(path)
    except OperatorError as error:  # the way out must not depend on a good file
        if path != DEFAULT_PATH:
            raise
        config = parse_config("", path)
        print(f"{error}\nGoing on with the Postfix in {config.postfix_dir}.")
    postfix = Postfix(config.postfix_dir)
    if not dry_run:
        keep.stop_watching(config)
    current = editor.read_files(postfix)
    unwired = edits.unwire(current, editor.read_record(postfix))
    changes = editor.difference(current, unwired)
    print("\n".join(changes) or "Postfix is not wired; nothing to undo.")
    if dry_run:
        print("\nThis was a dry run; nothing has changed.")
        return
    if changes:
        flush_ledger(config, postfix)
        # In two steps, since mail may be falling back at this very moment.
        halfway = edits.with_fallback_transport(unwired, current)
        outcome = editor.apply(postfix, current, halfway, None)
        if outcome is Reload.OUT_OF_REACH and halfway != current:  # it still needs the daemons
            raise OperatorError(
                "IDMX is out of Postfix's files, but this process cannot signal Postfix."
                " Run 'postfix reload' where it runs, then this command again"
            )
    if systemd.manages(config):
        for daemon in reversed(systemd.DAEMONS):
            systemd.stop(daemon)
    elif switch.manages(config):
        switch.switch_off(postfix)
    if changes:
        if halfway != unwired and not _keeps_fallback(postfix):
            editor.apply(postfix, halfway, unwired, None)
        _release(config, postfix)
        remove_leftovers(config, postfix)
        record_path(postfix.settings()).unlink(missing_ok=True)  # mail is no longer marked
        print("\nIDMX is out of Postfix. Keys, pins and records are kept.")
        if config.inbound:
            print("Remove the _idmx SVCB records, or senders wait for hours before they use SMTP.")


def sparing_fallback(postfix: Postfix, plan: editor.Plan) -> Files:
    """The planned wiring, keeping the fallback's SMTP client if queued mail names it."""
    spared = edits.with_fallback_transport(plan.wired, plan.current)
    return spared if spared != plan.wired and _keeps_fallback(postfix) else plan.wired


def _keeps_fallback(postfix: Postfix) -> bool:
    try:
        needed = queue.is_bound_for(postfix, names.FALLBACK_TRANSPORT)
    except PostfixError:
        needed = True
    if needed:
        print(
            f"\nThe service {names.FALLBACK_TRANSPORT} stays in master.cf, because queued mail may"
            " name it.\nIt is Postfix's own SMTP client; remove it once that mail has left."
        )
    return needed


def flush_ledger(config: Config, postfix: Postfix) -> None:
    """Gives each held delivery a last turn, so that Postfix hears what the ledger knows."""
    socket = postfix.settings().queue_directory / names.LMTP_SOCKET
    if (
        not (held := _unfinished(config))
        or not listening_process(socket)
        or not postfix.is_running()
    ):
        return
    print(f"\nTrying the queued IDMX deliveries once more: {len(held)}.")
    started = time.time()
    if not _retry(postfix, {delivery.queue_id for delivery in held if delivery.queue_id}):
        return
    deadline = time.monotonic() + _FLUSH_WAIT
    while time.monotonic() < deadline:
        waiting = {d.queue_id for d in _unfinished(config, saved_before=started)}
        waiting |= {d.queue_id for d in _unfinished(config) if d.awaits_postfix}
        if not any(m.queue_id in waiting and m.queue != "hold" for m in queue.list_queue(postfix)):
            break
        time.sleep(0.3)


def _release(config: Config, postfix: Postfix) -> None:
    """Lists what is left, and spares it the wait for Postfix's next queue run."""
    with contextlib.suppress(PostfixError):  # Postfix is stopped, and will retry when it starts
        queued = list(queue.list_queue(postfix))
        queue_ids = {message.queue_id for message in queued}
        left = [delivery for delivery in _unfinished(config) if delivery.queue_id in queue_ids]
        if left:
            print("\nThese now go by SMTP:")
        for delivery in left:
            for name, recipient in delivery.recipients.items():
                if not recipient.finished:
                    doubt = (
                        " (it may have arrived already)" if delivery.may_have_arrived(name) else ""
                    )
                    print(f"  {delivery.queue_id}  {sanitize(name, 320)}{doubt}")
        ours = (queue.AT_OUR_TRANSPORT, queue.LOOKUP_FAILED)
        reasons = {m.queue_id: " ".join(reason for _, reason in m.recipients) for m in queued}
        _retry(postfix, {q for q, said in reasons.items() if any(words in said for words in ours)})


def _retry(postfix: Postfix, queue_ids: set[str]) -> bool:
    """Does nothing while the operator has paused a transport, as a retry would override that."""
    if PostfixSnapshot(postfix).deferred_transports:
        return False
    for queue_id in queue_ids:
        queue.retry_now(postfix, queue_id)
    return True


def _unfinished(config: Config, saved_before: float = float("inf")) -> list[Delivery]:
    try:
        connection = open_read_only(schema.ledger_path(config), schema.MIGRATIONS)
        if connection is None:
            return []
        with contextlib.closing(connection):
            return list(schema.unfinished(connection, saved_before))
    except (sqlite3.Error, OperatorError) as error:
        print(f"The ledger cannot be read: {error}")
        return []

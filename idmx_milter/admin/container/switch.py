"""What `setup` and `setup --undo` do in a container, where Postfix's files do not last."""

from idmx_milter.admin import certificate, systemd
from idmx_milter.admin.container import border, supervisor
from idmx_milter.config.load import DEFAULT_PATH
from idmx_milter.config.model import Config
from idmx_milter.postfix import queue
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.runtime.errors import OperatorError

OFF = DEFAULT_PATH.with_name("off")


def manages(config: Config) -> bool:
    return config.path == DEFAULT_PATH and supervisor.CONFIGURATION.exists()


def needed_programs(config: Config) -> list[str]:
    needed = systemd.needed_daemons(config) + ["certificate"] * certificate.is_borrowed(config)
    return [program for program in supervisor.PROGRAMS if program in needed]


def switch_on(config: Config) -> None:
    """For a Postfix that is wired."""
    OFF.unlink(missing_ok=True)
    postfix = Postfix(config.postfix_dir)
    if config.signing:
        border.note_this_run(postfix)
    restart_programs(config)


def restart_programs(config: Config) -> None:
    needed = needed_programs(config)
    directory = Postfix(config.postfix_dir).settings().queue_directory
    for program in supervisor.PROGRAMS:
        if program not in needed:
            supervisor.stop(program)
    if failed := [program for program in needed if not supervisor.restart(program, directory)]:
        raise OperatorError(
            f"not started: {', '.join(failed)}; the container's log tells why."
            " If this container began with a bad config.toml, run 'postfix-idmx setup'"
        )


def switch_off(postfix: Postfix) -> None:
    """Until the next `setup`, in this container and in new ones."""
    OFF.parent.mkdir(exist_ok=True)
    OFF.write_text("While this file exists, IDMX stays off. 'postfix-idmx setup' removes it.\n")
    for program in reversed(supervisor.PROGRAMS):
        supervisor.stop(program)
    border.forget_run(postfix.settings())
    requeue_fallback(postfix)


def requeue_fallback(postfix: Postfix) -> None:
    """Mail that has fallen back names a service of ours. Requeued, it takes Postfix's own route."""
    # A message under delivery would be doubled, and one on hold released.
    queues = ("deferred",) if postfix.is_running() else ("deferred", "incoming", "active")
    waiting = {message.queue_id for message in queue.list_queue(postfix) if message.queue in queues}
    if waiting := waiting.intersection(queue.bound_for(postfix, names.FALLBACK_TRANSPORT)):
        postfix.run("postsuper", "-r", "-", *queues, lines=waiting)
        print(f"Requeued the mail that had fallen back to SMTP: {len(waiting)} message(s).")

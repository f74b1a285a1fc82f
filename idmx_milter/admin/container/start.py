"""What happens in a container just before Postfix starts. Postfix starts whatever comes of it."""

import os
import subprocess
from pathlib import Path

import tomlkit

from idmx_milter.admin import accounts, keep
from idmx_milter.admin.config_edit import template, write_config
from idmx_milter.admin.container import border, switch
from idmx_milter.admin.keys import create_missing_keys
from idmx_milter.admin.layout import make_directories
from idmx_milter.config.load import DEFAULT_PATH, load_config
from idmx_milter.config.model import Config
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.instance import Postfix, PostfixError
from idmx_milter.runtime.errors import OperatorError

DEFAULT_INSTANCE = Postfix(Path("/etc/postfix"))


def before_postfix(postfix: Postfix) -> None:
    if postfix.is_running():
        return
    try:
        if switch.OFF.exists():
            print("postfix-idmx: IDMX is off; 'postfix-idmx setup' switches it on.")
        else:
            _start(postfix)
    finally:
        _rescue_fallback(postfix)


def _rescue_fallback(postfix: Postfix) -> None:
    """Once, if the last Postfix had the service for such mail, and this one has not."""
    settings = postfix.settings()
    left_socket = settings.queue_directory / "private" / names.FALLBACK_TRANSPORT
    if left_socket.exists() and not settings.service(names.FALLBACK_TRANSPORT):
        try:
            switch.requeue_fallback(postfix)
            left_socket.unlink()
        except PostfixError as error:
            print(f"postfix-idmx: warning: cannot requeue the mail that had fallen back: {error}")


def _start(postfix: Postfix) -> None:
    if not DEFAULT_PATH.exists():
        _write_first_config(postfix)
    config = load_config(DEFAULT_PATH)
    if not config.postfix_dir.samefile(postfix.config_dir):
        raise OperatorError(
            f"postfix.config_dir in {config.path} is {config.postfix_dir},"
            f" but Postfix starts with {postfix.config_dir}"
        )
    if not _is_on_volume(config.state_dir):
        print(
            f"postfix-idmx: warning: {config.state_dir} is not on a volume,"
            " so a new container may deliver a message twice."
        )
    _admit_our_users(postfix)
    _mend_secrets(config)
    if not (config.signing or config.inbound):
        _run_setup()
        return
    create_missing_keys(config)
    make_directories(config, postfix, postfix.settings())  # or the record cannot be read
    with border.carrying_record(postfix):
        keep.restore_wiring(config)
    switch.switch_on(config)
    print(f"postfix-idmx: Postfix is wired. Running: {', '.join(switch.needed_programs(config))}.")


def _write_first_config(postfix: Postfix) -> None:
    if not _is_on_volume(DEFAULT_PATH.parent):
        raise OperatorError(f"{DEFAULT_PATH.parent} is not on a volume, and would lose its keys")
    document = tomlkit.parse(template())
    if postfix != DEFAULT_INSTANCE:
        document["postfix"]["config_dir"] = str(postfix.config_dir)
    write_config(DEFAULT_PATH, tomlkit.dumps(document))


def _run_setup() -> None:
    """Its list of changes is long, and may hold a secret."""
    if subprocess.run(["postfix-idmx", "setup"], stdout=subprocess.DEVNULL, check=False).returncode:
        raise OperatorError("the first 'postfix-idmx setup' failed")
    print("postfix-idmx: Postfix is wired. Publish the records of 'postfix-idmx key show'.")


def _is_on_volume(path: Path) -> bool:
    mounts = {line.split()[1] for line in Path("/proc/mounts").read_text().splitlines()} - {"/"}
    return any(map(path.resolve().is_relative_to, mounts))


def _admit_our_users(postfix: Postfix) -> None:
    """Only root may use the queue of an instance that the default one does not name."""
    name = "alternate_config_directories"
    if postfix != DEFAULT_INSTANCE:
        listed = DEFAULT_INSTANCE.settings().items(name)
        if str(postfix.config_dir) not in listed:
            DEFAULT_INSTANCE.run(
                "postconf", f"{name}={','.join([*listed, str(postfix.config_dir)])}"
            )


def _mend_secrets(config: Config) -> None:
    """An earlier image may have had other IDs for our groups."""
    for folder, name in (("keys", accounts.SENDER), ("tls", accounts.BRIDGE)):
        directory, account = config.path.parent / folder, accounts.find(name)
        if account and directory.exists():
            for path in (directory, *directory.rglob("*")):
                if path.lstat().st_gid != account.pw_gid:
                    os.lchown(path, -1, account.pw_gid)

"""Moves the calling thread, and all that it starts, into a network and mounts of its own."""

import contextlib
import ctypes
import os
import subprocess
from pathlib import Path

_CLONE_FS, _CLONE_NEWNS, _CLONE_NEWNET = 0x200, 0x20000, 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, **options)
    assert done.returncode == 0, f"{command}: {done.stdout!r} {done.stderr!r}"
    return done.stdout.decode(errors="replace")


def _check(result):
    if result != 0:
        reason = os.strerror(ctypes.get_errno())
        raise RuntimeError(f"the lab needs root to make namespaces ({reason}); use 'make test'")


@contextlib.contextmanager
def private_namespaces():
    directory = Path.cwd()
    outer = [os.open(f"/proc/thread-self/ns/{kind}", os.O_RDONLY) for kind in ("net", "mnt")]
    _check(_libc.unshare(_CLONE_NEWNS | _CLONE_NEWNET))
    try:
        run("mount", "--make-rprivate", "/")
        run("ip", "link", "set", "lo", "up")
        yield
    finally:
        _check(_libc.unshare(_CLONE_FS))
        for descriptor in outer:
            _check(_libc.setns(descriptor, 0))
            os.close(descriptor)
        os.chdir(directory)


def join_network(process):
    """Moves the calling thread into the network of another process, for good."""
    with Path(f"/proc/{process}/ns/net").open() as network:
        _check(_libc.setns(network.fileno(), _CLONE_NEWNET))


def bind(source, target):
    run("mount", "--bind", source, target)


def add_address(address):
    run("ip", "address", "replace", address, "dev", "lo", *(["nodad"] if ":" in address else []))

"""Runs the programs that stand beside a stack's Postfix."""

import functools
import shutil

from tests.lab.opendkim import listens
from tests.lab.process import Process, kill_group
from tests.lab.waiting import wait_for


class Program(Process):
    """Runs as `user`, in a process group of its own, so that its workers end with it."""

    def __init__(self, command, output, user):
        account = {"user": user, "group": user, "extra_groups": []}
        super().__init__(command, output, start_new_session=True, cwd="/", **account)

    def kill(self):
        if self.running:
            kill_group(self.pid)
            self.popen.wait()


class Programs:
    def __init__(self, stack):
        self._stack = stack
        self._running = {}
        self._stand_ins = {}

    def home(self, name, user):
        """A directory for the program's own files."""
        path = self._stack.directory / name
        path.mkdir(exist_ok=True)
        shutil.chown(path, user, user)
        return path

    def run(self, name, user, command, port, settings="", address=None, ready=listens):
        """Starts a program, or restarts it if its command or `settings` have changed.

        `settings` go into <home>/NAME.conf. `ready` is asked about its address and `port`.
        """
        fill = self._stack.files.fill
        command, settings = fill(command).split(), fill(settings)
        listener = (address or self._stack.loopback, port)
        path = self._stack.directory / f"{name}.conf"
        if name in self._running:
            old, _ = self._running[name]
            if (old.command, path.read_text()) == (command, settings):
                return
            old.kill()
            wait_for(lambda: not listens(*listener), f"{name} to end")
        path.write_text(settings)
        program = Program(command, self._stack.directory / f"{name}.output", user)
        self._running[name] = program, functools.partial(ready, *listener)
        program.launch()

    def stand_in(self, serve, port, *arguments):
        """Starts one of stand_ins.py, once."""
        if port not in self._stand_ins:
            self._stand_ins[port] = serve((self._stack.loopback, port), *arguments)

    def wait(self):
        for program, ready in self._running.values():
            program.wait_until(ready)

    def stop(self):
        for program, _ in self._running.values():
            program.kill()
        for server in self._stand_ins.values():
            server.shutdown()
            server.server_close()
        self._running, self._stand_ins = {}, {}

"""Runs the command many times in one child process, to pay for its imports once.

The tests' own process will not do: the HTTP client's threads stay in the network namespace
in which they began, which may not be this lab's.
"""

import contextlib
import io
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace


class Runner:
    def __init__(self):
        self._child = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).parents[3],
        )

    def __call__(self, *arguments):
        print(json.dumps([str(word) for word in arguments]), file=self._child.stdin, flush=True)
        return SimpleNamespace(**json.loads(self._child.stdout.readline()))

    def close(self):
        self._child.kill()
        self._child.communicate()


def serve():
    from idmx_milter.admin.probe import session
    from idmx_milter.cli import main, probe

    main.DEFAULT_PATH = probe.DEFAULT_PATH = Path("/nonexistent/config.toml")
    usual = session.TIMEOUT
    for line in sys.stdin:
        sys.argv[1:] = json.loads(line)
        session.TIMEOUT = 2 if "stalls.test" in sys.argv else usual
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = main.run_command()
        print(
            json.dumps({"status": status, "out": out.getvalue(), "err": err.getvalue()}), flush=True
        )


if __name__ == "__main__":
    serve()

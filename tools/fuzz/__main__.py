"""Runs each target in a process of its own, since libFuzzer never returns."""

import argparse
import importlib
import re
import subprocess
import sys
from pathlib import Path

import atheris

WORK = Path("build/fuzz")
GUIDING = ["idmx_milter", "policy_service", "http_sf", "tests"]  # whose coverage steers the search


def targets():
    return importlib.import_module("tools.fuzz.targets").TARGETS


def fuzz(name, seconds):
    with atheris.instrument_imports(include=GUIDING):
        check, seeds = targets()[name]
    corpus = WORK / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    # No input of this size may take seconds: that would be worse than linear.
    limits = [f"-max_total_time={seconds}", "-max_len=8192", "-timeout=5"]
    atheris.Setup([sys.argv[0], str(corpus), f"-artifact_prefix={corpus}-", *limits], check)
    atheris.Fuzz()


def passes(name, seconds):
    command = [sys.executable, "-m", "tools.fuzz", "--seconds", str(seconds), "--here", name]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = done.stdout.decode(errors="replace")
    runs = re.search(r"Done (\d+) runs", output)
    if done.returncode or not runs:
        cause = [line for line in output.splitlines() if not line.startswith(("#", "INFO:"))]
        print(f"{name}: FAILED", *cause, sep="\n    ", flush=True)
        return False
    print(f"{name}: {int(runs[1]):,} inputs, no fault", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(prog="make fuzz")
    parser.add_argument("--seconds", type=int, required=True)
    parser.add_argument("--here", help=argparse.SUPPRESS)
    parser.add_argument("targets", nargs="*")
    arguments = parser.parse_args()
    if arguments.here:
        fuzz(arguments.here, arguments.seconds)
    if arguments.seconds < 1 or not set(arguments.targets) <= set(targets()):
        parser.error(f"needs at least a second, and targets among: {' '.join(targets())}")
    results = [passes(name, arguments.seconds) for name in arguments.targets or targets()]
    return not all(results)


sys.exit(main())

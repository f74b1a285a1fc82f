"""Installed outside the checkout, from a wheel or from git, the product carries mail."""

import shutil
import sys
from pathlib import Path

from tests.lab import Lab
from tests.lab.namespace import run

CHECKOUT = Path(__file__).parents[2]


def repository(directory):
    """The working tree as a repository of its own, so that uncommitted changes are tested."""
    listed = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in run("git", "-c", "safe.directory=*", "-C", CHECKOUT, *listed).split("\0"):
        if (CHECKOUT / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, directory / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Test"]):
        run("git", *identity, "-C", directory, *arguments)
    return directory


def install(requirement, venv):
    """Returns the command. The new environment sees none of the libraries of this one."""
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin" / "python"]
    run(*pip, "install", "--no-compile", "-c", CHECKOUT / "requirements.lock", requirement, cwd="/")
    return (str(venv / "bin" / "postfix-idmx"),)


def test_a_wheel_and_a_git_install_exchange_mail(tmp_path):
    source = repository(tmp_path / "source")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source)
    [wheel] = tmp_path.glob("dist/*.whl")
    commands = {
        "wheel.test": install(wheel, tmp_path / "wheel"),
        "git.test": install(f"git+{source.as_uri()}", tmp_path / "git"),
    }
    shutil.rmtree(source)

    with Lab() as lab:  # only now, since pip needs the network
        hosts = [lab.host(d, sends=True, receives=True, command=c) for d, c in commands.items()]
        for sender, receiver in (hosts, reversed(hosts)):
            for by in ("submit", "sendmail"):
                sender.cli("discover", receiver.domain)
                tag = sender.send(f"bob@{receiver.domain}", by=by)
                assert [mail.by_idmx for mail in receiver.wait_for_mail(tag)] == [True]

        for domain, command in commands.items():  # this reads the template, which is not Python
            config = tmp_path / f"{domain}.toml"
            run(*command, "--config", config, "key", "new", domain, cwd="/")
            assert "[outbound]" in config.read_text()

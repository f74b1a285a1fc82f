"""postsrsd 1 serves two TCP tables, and postsrsd 2 one socketmap. Debian has had both."""

import functools
import subprocess

PORT = 10002  # the last that it opens


@functools.cache
def is_version_2():
    said = subprocess.run(["postsrsd", "-v"], capture_output=True, text=True)
    return (said.stdout + said.stderr).startswith("2.")


def tables(address="127.0.0.1"):
    """For sender_canonical_maps and recipient_canonical_maps."""
    if is_version_2():
        return tuple(f"socketmap:inet:{address}:{PORT}:{way}" for way in ("forward", "reverse"))
    return f"tcp:{address}:10001", f"tcp:{address}:{PORT}"


def command(directory, domain, *other_domains, address="127.0.0.1"):
    """Writes its files. It rewrites all senders but those of the domains, to the first."""
    (secret := directory / "srs.secret").write_text("a secret of the lab, long enough\n")
    domains = [domain, *other_domains]
    if not is_version_2():
        return [
            "postsrsd",
            "-4",
            f"-l{address}",
            f"-s{secret}",
            f"-d{domain}",
            f"-X{','.join(domains)}",
        ]
    (config := directory / "postsrsd.conf").write_text(
        f"domains = {{ {', '.join(map(repr, domains))} }}\n"
        f"srs-domain = {domain}\n"
        f"socketmap = inet:{address}:{PORT}\n"
        f"secrets-file = {secret}\n"
        'unprivileged-user = ""\n'
        'chroot-dir = ""\n'
    )
    return ["postsrsd", "-C", str(config)]

"""Makes signing keys."""

import os

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from idmx_milter.admin import accounts
from idmx_milter.config.model import Config, KeyFile
from idmx_milter.outbound.keys import load_signer


def create_missing_keys(config: Config) -> list[KeyFile]:
    """Returns the keys that it made. One that exists must be usable."""
    made = []
    for signing in config.signing.tables:
        if not signing.current.path.exists():
            create_key(signing.current)
            made.append(signing.current)
        load_signer(signing.current)
    return made


def create_key(key_file: KeyFile) -> None:
    """Never replaces a key. The sending account may read the new one but not change it."""
    account = accounts.find(accounts.SENDER) if os.geteuid() == 0 else None
    group = account.pw_gid if account else -1
    directory = key_file.path.parent
    if not directory.exists():
        accounts.make_directory(directory, 0o750 if account else 0o700, group=group)
    pem = Ed25519PrivateKey.generate().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    with open(key_file.path, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        os.fchown(file.fileno(), -1, group)
        os.fchmod(file.fileno(), 0o640 if account else 0o600)
        file.write(pem)
        file.flush()
        os.fsync(file.fileno())

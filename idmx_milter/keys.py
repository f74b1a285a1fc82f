"""Signing keys on disk, and whether DNS shows them."""

import os

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from idmx_milter import accounts, resolver
from idmx_milter.config.model import Config, KeyFile
from idmx_milter.errors import OperatorError
from idmx_milter.protocol.key_record import KeyRecordError, select_key
from idmx_milter.protocol.signature import Signer


def load_signer(key_file: KeyFile) -> Signer:
    where = f'signing."{key_file.key_id.domain}": {key_file.path}'
    try:
        key = serialization.load_pem_private_key(key_file.path.read_bytes(), password=None)
    except FileNotFoundError:
        raise OperatorError(f"{where} is missing; 'postfix-idmx key new' makes it") from None
    except OSError as error:
        raise OperatorError(f"{where}: {error.strerror}") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise OperatorError(f"{where} is not an unencrypted PEM private key") from None
    if not isinstance(key, Ed25519PrivateKey):
        raise OperatorError(f"{where} is not an Ed25519 key, the only kind that IDMX uses")
    return Signer(key_file.key_id, key)


def create_missing_keys(config: Config) -> list[KeyFile]:
    """Returns the keys that it made. One that exists must be usable."""
    made = []
    for signing in config.signing.values():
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


async def publication_fault(signer: Signer) -> tuple[str | None, float]:
    """Why receivers would refuse this key, if they would, and the TTL. Raises DnsError."""
    records, ttl = await resolver.query_txt(str(signer.key_id))
    try:
        published = select_key(records)
    except KeyRecordError as error:
        return f"{error} at {signer.key_id}", ttl
    if published != signer.key.public_key():
        return f"the record at {signer.key_id} holds another key", ttl
    return None, ttl

"""Signing keys on disk, and whether DNS shows them."""

import contextlib
import os
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from idmx_milter.config.model import Config, KeyFile
from idmx_milter.net import resolver
from idmx_milter.outbound import authority
from idmx_milter.protocol.key_record import KeyRecordError, format_record, select_key
from idmx_milter.protocol.signature import Signer
from idmx_milter.runtime.errors import OperatorError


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


class Keyring:
    """Reads each key file once, when it is first needed."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._keys: dict[Path, Ed25519PrivateKey] = {}

    def signer(self, key_file: KeyFile) -> Signer:
        if key_file.path not in self._keys:
            self._keys[key_file.path] = load_signer(key_file).key
        return Signer(key_file.key_id, self._keys[key_file.path])

    def require_files(self) -> None:
        """Raises OperatorError for a file that cannot be read, without reading them all."""
        for key_file in self.config.signing.key_files:
            if not os.access(key_file.path, os.R_OK):
                self.signer(key_file)


class PublishedKeys:
    """The keys that DNS showed when it last answered, however long ago. One file for each."""

    def __init__(self, config: Config) -> None:
        self._directory = config.outbound_dir / "published"

    def __contains__(self, signer: Signer) -> bool:
        try:
            return self._file(signer).read_bytes() == _record(signer)
        except OSError:
            return False

    def note(self, signer: Signer, published: bool) -> None:
        with contextlib.suppress(OSError):  # the next check tries again
            if not published:
                self._file(signer).unlink()
            elif signer not in self:
                self._directory.mkdir(exist_ok=True)
                self._file(signer).write_bytes(_record(signer))

    def _file(self, signer: Signer) -> Path:
        return self._directory / str(signer.key_id)


def _record(signer: Signer) -> bytes:
    return format_record(signer.key.public_key()).encode()


async def publication_fault(signer: Signer, afresh: bool = False) -> tuple[str | None, float]:
    """Why receivers would refuse this key, if they would, and the TTL. Raises DnsError."""
    records, ttl = await (authority if afresh else resolver).query_txt(str(signer.key_id))
    try:
        published = select_key(records)
    except KeyRecordError as error:
        return f"{error} at {signer.key_id}", ttl
    if published != signer.key.public_key():
        return f"the record at {signer.key_id} holds another key", ttl
    return None, ttl

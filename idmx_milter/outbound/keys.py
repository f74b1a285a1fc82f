"""Signing keys on disk, and whether DNS shows them."""

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from idmx_milter.config.model import KeyFile
from idmx_milter.net import resolver
from idmx_milter.protocol.key_record import KeyRecordError, select_key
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

"""The TXT records that publish keys (signing §4)."""

import base64
import re
from collections.abc import Iterable

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

_IS_IDMX = re.compile(rb"\s*v\s*=\s*IDMX1\s*(?:;|\Z)")
# RFC 6376 §3.2: tag-name = ALPHA *ALNUMPUNC
_TAG_NAME = re.compile(rb"[A-Za-z][A-Za-z0-9_]*")


class KeyRecordError(ValueError):
    """No usable key: missing, malformed or revoked."""


def format_record(key: Ed25519PublicKey) -> str:
    return f"v=IDMX1; k=ed25519; p={base64.b64encode(key.public_bytes_raw()).decode()}"


def select_key(records: Iterable[bytes]) -> Ed25519PublicKey:
    """The key among the TXT records at a key's name, each with its strings joined."""
    ours = [record for record in records if _IS_IDMX.match(record)]
    if len(ours) != 1:
        raise KeyRecordError("more than one IDMX key record" if ours else "no IDMX key record")
    tags = _tags(ours[0])
    if tags.get(b"p") == b"":
        raise KeyRecordError("the key is revoked")
    if tags.get(b"k") != b"ed25519":
        raise KeyRecordError("the key record needs k=ed25519")
    try:
        raw = base64.b64decode(b"".join(tags.get(b"p", b"").split()), validate=True)
        return Ed25519PublicKey.from_public_bytes(raw)
    except ValueError:
        raise KeyRecordError("p= in the key record is not 32 bytes in padded base64") from None


def _tags(record: bytes) -> dict[bytes, bytes]:
    tags: dict[bytes, bytes] = {}
    for specification in record.strip().removesuffix(b";").split(b";"):
        name, equals, value = (part.strip() for part in specification.partition(b"="))
        if not equals or not _TAG_NAME.fullmatch(name) or name in tags:
            raise KeyRecordError("the key record is not a valid tag list")
        tags[name] = value
    return tags

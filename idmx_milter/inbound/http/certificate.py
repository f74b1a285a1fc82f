"""Loads the certificate and its key, and checks that senders can use them."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.x509.oid import ExtensionOID

from idmx_milter.runtime.errors import OperatorError

_PEM = serialization.Encoding.PEM
_MAY_BE_CRITICAL = (
    ExtensionOID.BASIC_CONSTRAINTS,
    ExtensionOID.KEY_USAGE,
    ExtensionOID.EXTENDED_KEY_USAGE,
    ExtensionOID.SUBJECT_ALTERNATIVE_NAME,
    ExtensionOID.NAME_CONSTRAINTS,
    ExtensionOID.CRL_DISTRIBUTION_POINTS,
)


@dataclass(frozen=True)
class Pair:
    leaf: x509.Certificate
    pem: bytes = field(repr=False)  # the chain, then the key

    @property
    def names(self) -> list[str]:
        return [
            name.lower()
            for extension in self.leaf.extensions
            if isinstance(extension.value, x509.SubjectAlternativeName)
            for name in extension.value.get_values_for_type(x509.DNSName)
        ]

    def covers(self, host: str) -> bool:
        return bool({host, f"*.{host.partition('.')[2]}"}.intersection(self.names))


def load_pair(certificate: Path, private_key: Path) -> Pair:
    """Raises OperatorError unless the bridge can serve with these two files."""
    pair = parse_pair(_read(certificate), _read(private_key), certificate, private_key)
    tls_context(certificate, private_key)
    return pair


def tls_context(certificate: Path, private_key: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0  # they cost each handshake, and resuming saves no round trip
    try:
        context.load_cert_chain(certificate, private_key, password="")
    except OSError as error:
        raise OperatorError(f"{certificate}: OpenSSL cannot use it: {error}") from None
    return context


def parse_pair(chain_pem: bytes, key_pem: bytes, certificate: Path, private_key: Path) -> Pair:
    """The paths are for the error messages."""
    try:
        chain = x509.load_pem_x509_certificates(chain_pem)
        public_key, extensions = chain[0].public_key(), chain[0].extensions
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion, x509.DuplicateExtension):
        raise OperatorError(f"{certificate}: not a certificate in PEM form") from None
    try:
        key = serialization.load_pem_private_key(key_pem, None)
    except TypeError:
        raise OperatorError(f"{private_key}: has a password; store it without one") from None
    except (ValueError, UnsupportedAlgorithm):
        raise OperatorError(f"{private_key}: not a private key in PEM form") from None
    if key.public_key() != public_key:
        raise OperatorError(f"{private_key} is not the key of the first entry in {certificate}")
    if not _is_supported(key):
        raise OperatorError(
            f"{private_key}: use RSA of 2048, 3072 or 4096 bits, P-256, P-384 or Ed25519"
        )
    if chain[0].version is not x509.Version.v3:
        raise OperatorError(f"{certificate}: not X.509 version 3, so it names no host")
    for extension in extensions:
        if extension.critical and extension.oid not in _MAY_BE_CRITICAL:
            oid = extension.oid.dotted_string
            raise OperatorError(f"{certificate}: the critical extension {oid} is not supported")
    pkcs8 = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return Pair(chain[0], b"".join(entry.public_bytes(_PEM) for entry in chain) + pkcs8)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except PermissionError:
        raise OperatorError(f"{path}: the bridge's user may not read it") from None
    except OSError as error:
        raise OperatorError(f"{path}: {error.strerror}") from None


def _is_supported(key: object) -> bool:
    if isinstance(key, rsa.RSAPrivateKey):
        return key.key_size in (2048, 3072, 4096) and key.public_key().public_numbers().e == 65537
    if isinstance(key, ec.EllipticCurvePrivateKey):
        return isinstance(key.curve, ec.SECP256R1 | ec.SECP384R1)
    return isinstance(key, ed25519.Ed25519PrivateKey)

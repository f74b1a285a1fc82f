"""A throw-away certificate authority."""

import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM
_SIGNS = x509.KeyUsage(
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=True,
    encipher_only=False,
    decipher_only=False,
)


def _name(text):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


class Authority:
    def __init__(self, directory):
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.certificate = directory / "ca.pem"
        authority = x509.BasicConstraints(ca=True, path_length=0)
        self.certificate.write_bytes(self._sign("Lab CA", self._key, 90, authority, _SIGNS))

    def issue(self, stem, *names, days=90, key=None, key_format=serialization.PrivateFormat.PKCS8):
        """Writes `<stem>.crt` and `<stem>.key`, and returns both paths."""
        key = key or ec.generate_private_key(ec.SECP256R1())
        certificate, private_key = (stem.with_name(f"{stem.name}.{end}") for end in ("crt", "key"))
        alternatives = x509.SubjectAlternativeName([x509.DNSName(name) for name in names])
        certificate.write_bytes(self._sign("Lab server", key, days, alternatives))
        private_key.write_bytes(key.private_bytes(PEM, key_format, serialization.NoEncryption()))
        return certificate, private_key

    def _sign(self, subject, key, days, *extensions):
        now = datetime.datetime.now(datetime.UTC)
        builder = (
            x509.CertificateBuilder()
            .subject_name(_name(subject))
            .issuer_name(_name("Lab CA"))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - datetime.timedelta(days=30))
            .not_valid_after(now + datetime.timedelta(days=days))
        )
        # Since 3.13, Python insists on these and on the authority's key usage (RFC 5280).
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        )
        for extension in (*extensions, *identifiers):
            critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            builder = builder.add_extension(extension, critical)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(PEM)

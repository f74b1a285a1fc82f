"""Lends the bridge the certificate that Postfix serves.

Postfix reads its key as root. The bridge faces the internet and must not, so root copies that
one pair to a file that only the bridge's group can read, and again after each renewal.
"""

import contextlib
import os
import re
import ssl
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.verification import PolicyBuilder, Store, VerificationError

from idmx_milter.admin import accounts
from idmx_milter.config.model import Config
from idmx_milter.inbound.http.certificate import Pair, parse_pair
from idmx_milter.inbound.inject.port_25 import public_smtpd
from idmx_milter.postfix.routing.hosting import public_domains
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.runtime.errors import OperatorError

_BEFORE_KEY = re.compile(rb"(?=-----BEGIN [A-Z ]*PRIVATE KEY-----)")
_LEGACY = (("cert_file", "key_file"), ("eccert_file", "eckey_file"))


class NoCertificate(OperatorError):
    pass


def copy_path(config_path: Path) -> Path:
    """One file holds the chain and the key, so that a renewal replaces both at one stroke."""
    return config_path.parent / "tls" / "postfix.pem"


def is_borrowed(config: Config) -> bool:
    return bool(config.inbound and config.inbound.certificate == copy_path(config.path))


def trusted_pair(config: Config, settings: Settings) -> tuple[Pair, str]:
    """A pair of Postfix's that senders would trust, and the host name for which they would."""
    smtpd = settings.seen_by(public_smtpd(settings))
    roots, causes = _roots(config.outbound.ca_file), []
    for source, files in _sources(smtpd):
        try:
            for pair in _pairs(files, source == "smtpd_tls_chain_files"):
                try:
                    return _trusted(pair, _wanted_names(config, smtpd, pair), roots, smtpd)
                except NoCertificate as failure:
                    causes.append(f"the one in {source} {failure}")
        except OperatorError as failure:
            causes.append(str(failure))
        except OSError as failure:
            causes.append(f"{failure.filename}: {failure.strerror}")
    cause = causes[0] if causes else "main.cf names none"
    raise NoCertificate(f"Postfix has no certificate that senders would trust: {cause}")


def is_current(config: Config, pair: Pair) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return copy_path(config.path).read_bytes() == pair.pem
    return False


def refresh_copy(config: Config, settings: Settings) -> bool:
    """Returns whether it has changed. Raises NoCertificate, and then the old copy stays."""
    pair, _ = trusted_pair(config, settings)
    if is_current(config, pair):
        return False
    path, account = copy_path(config.path), accounts.find(accounts.BRIDGE)
    group = account.pw_gid if account else -1
    if not path.parent.exists():
        accounts.make_directory(path.parent, 0o750 if account else 0o700, group=group)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        os.fchown(file.fileno(), -1, group)
        os.fchmod(file.fileno(), 0o640 if account else 0o600)
        file.write(pair.pem)
        file.flush()
        os.fsync(file.fileno())
    Path(file.name).replace(path)
    return True


def _sources(smtpd: Settings) -> Iterator[tuple[str, list[Path]]]:
    if chain_files := smtpd.items("smtpd_tls_chain_files"):  # Postfix then ignores the others
        yield "smtpd_tls_chain_files", list(map(Path, chain_files))
        return
    for certificate, key in _LEGACY:
        if (path := smtpd[f"smtpd_tls_{certificate}"]) not in ("", "none"):
            yield f"smtpd_tls_{certificate}", [Path(path), Path(smtpd[f"smtpd_tls_{key}"] or path)]


def _pairs(files: list[Path], chained: bool) -> Iterator[Pair]:
    contents = [file.read_bytes() for file in files]
    if not chained:
        yield parse_pair(contents[0], contents[1], files[0], files[1])
        return
    # postconf(5): each key is followed by its chain, whatever files they are spread over.
    for pem in _BEFORE_KEY.split(b"\n".join(contents))[1:]:
        yield parse_pair(pem, pem, files[-1], files[0])


def _wanted_names(config: Config, smtpd: Settings, pair: Pair) -> list[str]:
    if config.inbound:
        return [config.inbound.hostnames[0].partition(":")[0]]
    return list(public_domains([smtpd["myhostname"], *pair.names]))


def _trusted(
    pair: Pair, names: list[str], roots: list[x509.Certificate], smtpd: Settings
) -> tuple[Pair, str]:
    if not roots:
        raise NoCertificate("cannot be checked: this system has no root certificates")
    leaf, *given = x509.load_pem_x509_certificates(pair.pem)
    builder, at_hand = PolicyBuilder().store(Store(roots)), _authorities(smtpd)
    for name in names:
        with contextlib.suppress(VerificationError):
            verifier = builder.build_server_verifier(x509.DNSName(name))
            chain = verifier.verify(leaf, given + at_hand)
            if all(link in given for link in chain[1:-1]):
                return pair, name
            pem = b"".join(link.public_bytes(Encoding.PEM) for link in chain[:-1])
            return Pair(leaf, pem + _BEFORE_KEY.split(pair.pem)[1]), name
    if not any(map(pair.covers, names)):
        raise NoCertificate(f"does not name {names[0] if names else 'a public host'}")
    raise NoCertificate("is self-signed, has expired, or lacks its intermediate certificates")


def _authorities(smtpd: Settings) -> list[x509.Certificate]:
    """OpenSSL completes the chain that Postfix serves from these."""
    file, directory = smtpd["smtpd_tls_CAfile"], smtpd["smtpd_tls_CApath"]
    found = []
    for path in [
        *([Path(file)] if file else []),
        *(Path(directory).glob("*.[0-9]") if directory else ()),
    ]:
        with contextlib.suppress(OSError, ValueError), warnings.catch_warnings(action="ignore"):
            found += x509.load_pem_x509_certificates(path.read_bytes())
    return found


def _roots(ca_file: Path | None) -> list[x509.Certificate]:
    context = ssl.create_default_context()
    if ca_file:
        context.load_verify_locations(ca_file)
    roots = []
    with warnings.catch_warnings(action="ignore"):  # some old roots break rules of RFC 5280
        for der in context.get_ca_certs(binary_form=True):
            with contextlib.suppress(ValueError):
                roots.append(x509.load_der_x509_certificate(der))
    return roots

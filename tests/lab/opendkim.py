import base64
import functools
import socket

import dkim
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.lab.process import Process

PORT = 8891


@functools.cache
def _key():
    return rsa.generate_private_key(65537, 2048)


def _record():
    public = _key().public_key()
    der = public.public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    return f"v=DKIM1; k=rsa; p={base64.b64encode(der).decode()}"


def private_key():
    """The one key of every DKIM signer in the lab, as PEM."""
    return _key().private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )


def add_key_record(lab, domain):
    text = _record()
    lab.dns.set(f"dkim._domainkey.{domain}", "TXT", f'"{text[:200]}" "{text[200:]}"', publish=False)


def dkim_verifies(mail):
    return dkim.verify(mail.raw, dnsfunc=lambda name, timeout: _record().encode())


def listens(address, port):
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
        return probe.connect_ex((address, port)) == 0


def start_opendkim(lab, directory, domain, address):
    """Signs mail from 127.0.0.1 and from authenticated clients. Returns its name for main.cf."""
    (directory / "dkim.key").write_bytes(private_key())
    (directory / "opendkim.conf").write_text(
        f"Domain {domain}\nSelector dkim\nKeyFile {directory}/dkim.key\nRequireSafeKeys no\n"
        f"Socket inet:{PORT}@{address}\nMode s\nCanonicalization simple/simple\n"
    )
    add_key_record(lab, domain)
    command = ["opendkim", "-f", "-x", directory / "opendkim.conf"]
    process = Process(command, directory / "opendkim.output")
    # It takes five seconds to end when asked, and has nothing to save.
    lab.on_exit(process.kill)
    process.launch()
    process.wait_until(lambda: listens(address, PORT))
    return f"inet:{address}:{PORT}"

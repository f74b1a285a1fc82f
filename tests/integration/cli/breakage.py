"""Ways to put a lab host out of order for the length of a test."""

import contextlib
import datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.lab.opendkim import listens
from tests.lab.process import Process

PEM = serialization.Encoding.PEM
NGINX = Path(__file__).parents[3] / "postfix-examples/behind-proxy/nginx.conf"


class Breakage(contextlib.ExitStack):
    """Each change is taken back on exit."""

    def __init__(self, lab):
        super().__init__()
        self.lab = lab

    def dns(self, name, kind, *values):
        ttl, before = self.lab.dns._records.get((name, kind), (300, ()))
        self.callback(self.lab.dns.set, name, kind, *before, ttl=ttl)
        self.lab.dns.set(name, kind, *values)

    def file(self, path, content):
        self.callback(_replace, path, path.read_bytes())
        _replace(path, content)

    def postfix(self, host, *options, **main):
        """`options` are for `postconf -P`."""
        self.callback(_take_up, host)
        for name in ("main.cf", "master.cf"):
            self.callback(_replace, path := host.config_dir / name, path.read_bytes())
        if options:
            host.postconf("-P", *options)
        if main:
            host.postconf(**main)
        _take_up(host)

    def config(self, host, **tables):
        """The daemons that run take it up, if they can."""

        def restore(before):
            host.config = before
            host.configure()

        self.callback(restore, host.config)
        host.configure(**tables)

    def stop(self, daemon):
        self.callback(daemon.start)
        daemon.kill()

    def nginx(self, host, old="", new="", pair=None):
        """The example, with one replacement, on port 443 of `host`."""
        pair, directory = pair or host.certificate, host.directory
        text = NGINX.read_text()
        assert old in text
        for theirs, ours in (
            (old, new),
            ("listen [::]:443 ssl http2;", ""),
            ("listen 443", f"listen {host.address}:443"),
            ("idmx.example.org", host.idmx_host),
            ("/etc/postfix-idmx/tls/fullchain.pem", str(pair[0])),
            ("/etc/postfix-idmx/tls/privkey.pem", str(pair[1])),
        ):
            text = text.replace(theirs, ours)
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        paths = "".join(f"{kind}_temp_path {directory}/nginx;" for kind in kinds)
        (main := directory / "nginx.conf").write_text(
            f"daemon off; master_process off; pid {directory}/nginx.pid; events {{}}\n"
            f"http {{ access_log off; {paths}\n{text} }}"
        )
        proxy = Process(["nginx", "-e", "stderr", "-c", main], directory / "nginx.output")
        self.callback(proxy.stop)
        proxy.launch()
        proxy.wait_until(lambda: listens(host.address, 443))


def _replace(path, content):
    (whole := path.with_suffix(".whole")).write_bytes(content)
    whole.replace(path)


def _take_up(host):
    host._age_main_cf()
    if host._master and host._master.running:
        host.reload_postfix()


def issue_by_intermediate(stem, name):
    """Writes a root, an intermediate, a leaf for `name` and its key, and returns their paths."""
    now, issuer, paths = datetime.datetime.now(datetime.UTC), None, []
    for role in ("root", "intermediate", "leaf"):
        key = ec.generate_private_key(ec.SECP256R1())
        subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, role)])
        issuer_name, issuer_key = issuer or (subject, key)
        builder = x509.CertificateBuilder(
            issuer_name,
            subject,
            key.public_key(),
            x509.random_serial_number(),
            now - datetime.timedelta(days=1),
            now + datetime.timedelta(days=90),
        )
        critical = [
            x509.BasicConstraints(True, None),
            x509.KeyUsage(*[False] * 5, True, *[False] * 3),
        ]
        others = [
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()),
        ]
        if role == "leaf":
            critical, others = [], [*others, x509.SubjectAlternativeName([x509.DNSName(name)])]
        for extension in critical + others:
            builder = builder.add_extension(extension, extension in critical)
        paths.append(stem.with_name(f"{stem.name}-{role}.crt"))
        paths[-1].write_bytes(builder.sign(issuer_key, hashes.SHA256()).public_bytes(PEM))
        issuer = subject, key
    paths.append(stem.with_name(f"{stem.name}.key"))
    form = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    paths[-1].write_bytes(key.private_bytes(PEM, *form))
    return paths

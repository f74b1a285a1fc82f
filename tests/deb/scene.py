"""The two mail servers of these tests. Make the peer first."""

import shutil

from tests.deb import acme
from tests.deb.machine import ADDRESS, GATEWAY, SETTINGS, Machine
from tests.lab.namespace import add_address


def new_peer(lab):
    roots = lab.directory / "roots.pem"
    roots.write_text(lab.ca.certificate.read_text() + acme.start_acme(lab))
    config = {"outbound": {"ca_file": str(roots)}}
    return lab.host("b.test", sends=True, receives=True, config=config)


def new_machine(lab):
    """Debian with its stock Postfix, which trusts the lab's authorities and has no IDMX."""
    add_address(GATEWAY)
    lab.dns.stop()
    nsd_conf = lab.directory / "dns" / "nsd.conf"
    nsd_conf.write_text(f"{nsd_conf.read_text()}server:\n    ip-address: {GATEWAY}\n")
    for name in ("mail.example.org", "idmx.example.org"):
        lab.dns.set(name, "A", ADDRESS)
    lab.dns.set("example.org", "MX", "10 mail.example.org.")
    machine = Machine(lab)
    shutil.copy(lab.directory / "roots.pem", machine.path("/usr/local/share/ca-certificates/a.crt"))
    machine.boot()
    machine.sh(f"""
        echo postfix postfix/main_mailer_type select Internet Site | debconf-set-selections
        echo postfix postfix/mailname string example.org | debconf-set-selections
        apt-get install postfix
        useradd alice
        update-ca-certificates
        mkdir -p /root/.config/letsencrypt
        printf '%s\\n' 'server = {acme.DIRECTORY}' agree-tos register-unsafely-without-email \\
            >/root/.config/letsencrypt/cli.ini
    """)
    machine.stock_settings = machine.sh(SETTINGS)
    return machine

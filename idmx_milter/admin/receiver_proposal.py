"""An [inbound] table, from the name, address and certificate that Postfix has."""

import errno
import ipaddress
import socket

import tomlkit

from idmx_milter.admin import accounts, systemd
from idmx_milter.admin.certificate import NoCertificate, copy_path, trusted_pair
from idmx_milter.config.model import Config
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.runtime.errors import OperatorError
from idmx_milter.runtime.listen import Listen

_GET_ONE = """{cause}.
Nothing has changed. To get one, and have Postfix serve it:

  certbot certonly --standalone -d {host}
  postconf -e 'smtpd_tls_chain_files = {live}/privkey.pem, {live}/fullchain.pem'
  postconf -X smtpd_tls_cert_file smtpd_tls_key_file
  postfix reload

If a web server has port 80, use certbot's --webroot in place of --standalone.
Then run 'postfix-idmx setup --receive' again."""


def propose_inbound(text: str, config: Config, settings: Settings) -> str:
    try:
        _, name = trusted_pair(config, settings)
    except NoCertificate as cause:
        host = settings["myhostname"]
        live = f"/etc/letsencrypt/live/{host}"
        raise OperatorError(_GET_ONE.format(cause=cause, host=host, live=live)) from None
    listen, pair = _free_port(config, _address(settings)), str(copy_path(config.path))
    table = {
        "listen": str(listen),
        "hostnames": [name if listen.port == 443 else f"{name}:{listen.port}"],
        "certificate": pair,
        "private_key": pair,
    }
    return f"{text.rstrip()}\n\n[inbound]\n{tomlkit.dumps(table)}".lstrip()


def _address(settings: Settings) -> str:
    """Where Postfix keeps to one public address, the others belong to someone else."""
    addresses = []
    for item in settings.items("inet_interfaces"):
        try:
            addresses.append(ipaddress.ip_address(item.strip("[]")))
        except ValueError:
            return "::"
    public = [str(address) for address in addresses if not address.is_loopback]
    return public[0] if len(public) == 1 else "::"


def _free_port(config: Config, address: str) -> Listen:
    # Only our systemd unit lets the bridge's account bind a port below 1024.
    may_bind_443 = systemd.manages(config) or not accounts.find(accounts.BRIDGE)
    ports = (443, 8443) if may_bind_443 else (8443,)
    for port in ports:
        if not _is_taken(address, port):
            return Listen(address, port)
    raise OperatorError(
        f"another program listens on port {' and on '.join(map(str, ports))};"
        f" write [inbound] in {config.path} yourself, with another port in listen and hostnames"
    )


def _is_taken(address: str, port: int) -> bool:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        socket.create_server((address, port), family=family, dualstack_ipv6=address == "::").close()
    except ValueError:  # a kernel without IPv6
        return _is_taken("0.0.0.0", port)
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False

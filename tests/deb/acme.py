"""Pebble, a small ACME server, so that the real certbot can get a certificate in the lab."""

import json
import os
import ssl
import urllib.request

from tests.lab import nameserver
from tests.lab.opendkim import listens
from tests.lab.process import Process

DIRECTORY = "https://acme.test:14000/dir"


def start_acme(lab):
    """Returns the PEM certificate of the root that it issues under."""
    address = lab.new_address("acme.test")
    lab.dns.publish()
    certificate, key = lab.ca.issue(lab.directory / "acme", "acme.test")
    settings = {
        "listenAddress": f"{address}:14000",
        "managementListenAddress": f"{address}:15000",
        "certificate": str(certificate),
        "privateKey": str(key),
        "httpPort": 80,
        "tlsPort": 443,
    }
    config = lab.directory / "pebble.json"
    config.write_text(json.dumps({"pebble": settings}))
    pebble = Process(
        ["pebble", "-config", config, "-dnsserver", f"{nameserver.ADDRESS}:53"],
        lab.directory / "pebble.output",
        env=os.environ | {"PEBBLE_VA_NOSLEEP": "1", "PEBBLE_WFE_NONCEREJECT": "0"},
    )
    pebble.launch()
    lab.on_exit(pebble.stop)
    pebble.wait_until(lambda: listens(address, 14000) and listens(address, 15000))
    context = ssl.create_default_context(cafile=lab.ca.certificate)
    with urllib.request.urlopen("https://acme.test:15000/roots/0", context=context) as answer:
        return answer.read().decode()

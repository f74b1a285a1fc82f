"""Loads a set from postfix-examples/ into a lab host, changing only paths, names and addresses."""

import re
import tomllib
from pathlib import Path

from tests.lab.host import merged

EXAMPLES = Path(__file__).parents[2] / "postfix-examples"
NAMES = sorted(path.parent.name for path in EXAMPLES.glob("*/main.cf"))
_POSTFIX_FILES = ("main.cf", "master.cf")


class Example:
    def __init__(self, name, host, substitutions=()):
        self.name, self.host = name, host
        self._bare = {file: (host.config_dir / file).read_text() for file in _POSTFIX_FILES}
        self._substitutions = dict(substitutions) | {
            "/etc/postfix-idmx/tls/fullchain.pem": host.certificate[0],
            "/etc/postfix-idmx/tls/privkey.pem": host.certificate[1],
            "/etc/postfix-idmx": host.directory,
            "/etc/postfix": host.config_dir,
            "/var/lib/postfix-idmx": host.state_dir,
            "example.org": host.domain,
            "[::]:443": f"{host.address}:443",
        }

    def read(self, path):
        pattern = "|".join(map(re.escape, self._substitutions))
        text = (EXAMPLES / path).read_text()
        return re.sub(pattern, lambda found: str(self._substitutions[found[0]]), text)

    def install_config(self):
        """With what any host needs in the lab: its authority, its networks and short waits."""
        config = tomllib.loads(self.read(f"{self.name}/config.toml"))
        lab_needs = self.host.sending_config() | {"signing": None} if "signing" in config else {}
        self.host.configure(**merged(merged({}, lab_needs), config))

    def install_postfix_files(self, product):
        """Without the product, it is the operator's Postfix as it was before."""
        for file in _POSTFIX_FILES:
            text = self.read(f"{self.name}/{file}")
            if product:
                common = "".join(map(self.read, re.findall(r"(?m)^# Also add (\S+)$", text)))
                for name in re.findall(r"(?m)^(idmx_\w+) =", text):
                    common = re.sub(rf"(?m)^{name} =.*\n", "", common)
                text = common + text
            else:
                text = re.sub(r"(?m)^\w+ = \$idmx_milter$|, ?\$idmx_milter|^idmx_.*", "", text)
            (self.host.config_dir / file).write_text(self._bare[file] + text)
        self.host._age_main_cf()

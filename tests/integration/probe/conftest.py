import json
import ssl

import pytest
import tomlkit

from idmx_milter.admin.keys import create_key
from idmx_milter.config.load import load_config
from idmx_milter.outbound.keys import load_signer
from idmx_milter.protocol.key_record import format_record
from tests.integration.probe.faulty import Faulty
from tests.integration.probe.runner import Runner


def only_tls_13(context):
    context.minimum_version = ssl.TLSVersion.TLSv1_3


class Prober:
    """An operator at a.test, whose key is published, and at unpublished.test."""

    def __init__(self, lab):
        self.lab = lab
        self.config = lab.directory / "probe.toml"
        outbound = {"allow_networks": lab.NETWORKS, "ca_file": str(lab.ca.certificate)}
        signing = {"a.test": {}, "unpublished.test": {}}
        self.config.write_text(tomlkit.dumps({"signing": signing, "outbound": outbound}))
        keys = [signing.current for signing in load_config(self.config).signing.values()]
        for key in keys:
            create_key(key)
        self.signer = load_signer(keys[0])
        record = format_record(self.signer.key.public_key())
        lab.dns.set(str(self.signer.key_id), "TXT", f'"{record}"')
        self.command = Runner()
        lab.on_exit(self.command.close)

    def receiver(self, domain, **options):
        """A correct receiver, unless `options` spoil its TLS."""
        model = Faulty(domain, self.signer)
        options = {"capabilities": model.get, "tls": only_tls_13} | options
        return self.lab.receiver(domain, model.post, **options)

    def run(self, *arguments):
        return self.command("--config", self.config, "probe", *arguments)

    def findings(self, *arguments):
        done = self.run(*arguments, "--json")
        report = json.loads(done.out)
        failed = any(finding["verdict"] == "fail" for finding in report["findings"])
        assert (done.status, report["passed"], done.err) == (int(failed), not failed, "")
        return report["findings"]

    def faults(self, *arguments):
        """The verdict of each rule that is not ok."""
        findings = self.findings(*arguments)
        return {f["rule"]["name"]: f["verdict"] for f in findings if f["verdict"] != "ok"}


@pytest.fixture(scope="module")
def prober(lab):
    return Prober(lab)

"""Check any domain's IDMX receiver against the draft, from outside.

Prints one line for each rule, and exits with 1 if a MUST is broken. Without
--recipient it needs no configuration, and signs nothing with your keys.
"""

import argparse
import asyncio
import json
import os
from dataclasses import asdict

from idmx_milter.admin.domains import signing_domains
from idmx_milter.admin.probe.probe import Probe, Sending
from idmx_milter.admin.probe.report import Grade, Observation, ProbeReport
from idmx_milter.config.load import DEFAULT_PATH, load_config
from idmx_milter.config.model import Config
from idmx_milter.net.https import Https
from idmx_milter.net.resolver import DnsError
from idmx_milter.outbound.keys import load_signer, publication_fault
from idmx_milter.protocol.domain import Domain, typed_domain
from idmx_milter.protocol.mailbox import Mailbox
from idmx_milter.protocol.signature import Signer
from idmx_milter.runtime.errors import OperatorError

EXAMPLES = """\
  postfix-idmx probe example.org
  postfix-idmx probe example.org --recipient postmaster@example.org
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("domain", metavar="DOMAIN")
    parser.add_argument(
        "--recipient", metavar="ADDRESS", help="also try signed requests; ADDRESS gets one message"
    )
    parser.add_argument("--sign-as", metavar="DOMAIN", help="default: the first under [signing]")
    parser.add_argument("--large", action="store_true", help="also upload 25 MiB, and too much")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    try:
        domain = typed_domain(arguments.domain)
        sign_as = typed_domain(arguments.sign_as) if arguments.sign_as else None
    except ValueError as error:
        raise OperatorError(str(error)) from None
    recipient = None if arguments.recipient is None else _recipient(arguments.recipient, domain)
    if not recipient and (sign_as or arguments.large):
        raise OperatorError("--sign-as and --large need --recipient")
    wanted = recipient or arguments.config != DEFAULT_PATH or os.access(DEFAULT_PATH, os.R_OK)
    config = load_config(arguments.config) if wanted else None
    sending = None
    if config and recipient:
        sending = Sending(asyncio.run(_signer(config, sign_as)), recipient, arguments.large)

    report = ProbeReport((lambda _: None) if arguments.json else _Lines())
    asyncio.run(_probe(domain, config, sending, report))
    passed = not report.count(Grade.FAIL)
    if arguments.json:
        findings = [asdict(finding) for finding in report.findings]
        print(json.dumps({"domain": domain, "passed": passed, "findings": findings}, indent=2))
    else:
        counts = ", ".join(f"{report.count(verdict)} {verdict}" for verdict in Grade)
        print(f"\n{domain} {'passes' if passed else 'fails'}: {counts}.")
        if passed and not sending:
            print("Signed requests were not tried; --recipient does that.")
    return 0 if passed else 1


def _recipient(address: str, domain: Domain) -> Mailbox:
    try:
        recipient = Mailbox.from_smtp(address.strip())
    except ValueError as error:
        raise OperatorError(f"--recipient: {error}") from None
    if recipient.domain != domain:
        raise OperatorError(f"--recipient must be an address at {domain}")
    return recipient


async def _signer(config: Config, domain: Domain | None) -> Signer:
    """A key that DNS shows. With any other, a correct receiver would seem to be at fault."""
    domain = domain or next(iter(signing_domains(config).all), None)
    if domain is None or domain not in config.signing:
        table = f'[signing."{domain}"]' if domain else "[signing]"
        raise OperatorError(f"{config.path}: --recipient needs a key, and there is no {table}")
    faults = []
    for signer in map(load_signer, config.signing[domain].keys):
        try:
            fault, _ = await publication_fault(signer)
        except DnsError as error:
            fault = str(error)
        if not fault:
            return signer
        faults.append(fault)
    raise OperatorError(f"cannot sign: {faults[0]}; 'postfix-idmx key show' prints the record")


async def _probe(
    domain: Domain, config: Config | None, sending: Sending | None, report: ProbeReport
) -> None:
    https = Https(config.outbound.ca_file if config else None)
    allowed = config.outbound.allow_networks if config else ()
    try:
        await Probe(domain, https, allowed, sending, report).run()
    finally:
        await https.close()


class _Lines:
    """Prints each finding as it is made, under its subject."""

    def __init__(self) -> None:
        self._subject = ""

    def __call__(self, finding: Observation) -> None:
        if finding.subject != self._subject:
            self._subject = finding.subject
            print(self._subject)
        rule = finding.rule
        verdict = finding.verdict.upper() if finding.verdict is Grade.FAIL else finding.verdict
        detail = f": {finding.detail}" if finding.detail else ""
        print(f"  {verdict:5}{rule.level:7}{rule.section:17}{rule.text}{detail}", flush=True)

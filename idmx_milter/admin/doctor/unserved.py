"""Hosted domains whose SVCB record leads to a bridge that refuses them."""

from collections.abc import Iterator

from idmx_milter.admin.doctor.finding import Finding, Subject, error
from idmx_milter.admin.domains import hosted_domains, name_some
from idmx_milter.admin.publication import ask_all
from idmx_milter.discovery.svcb import look_up
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.protocol.domain import Domain


def unserved(subject: Subject) -> Iterator[Finding]:
    inbound = subject.config.inbound
    assert inbound
    if not inbound.domains:
        return

    async def leads_here(domain: Domain) -> bool:
        endpoints = (await look_up(domain)).advertisement.endpoints
        return any(str(each).removesuffix(":443") in inbound.hostnames for each in endpoints)

    hosted = hosted_domains(PostfixSnapshot(subject.postfix), list(subject.config.signing))
    unlisted = [domain for domain in hosted.domains if domain not in inbound.domains]
    answers = zip(unlisted, ask_all(leads_here, unlisted), strict=True)
    if refused := [domain for domain, answer in answers if answer is True]:
        yield error(
            f"IDMX mail bounces: inbound.domains lacks {name_some(refused)}, whose SVCB record"
            " leads here",
            "add each such domain to inbound.domains and reload the bridge, or delete its record",
        )

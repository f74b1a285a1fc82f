"""The capabilities document, and the answer to an unknown version."""

import re
import time

from idmx_milter.admin.probe.report import ProbeReport, Rule
from idmx_milter.admin.probe.session import ProbeSession, describe, media_type_fault
from idmx_milter.protocol import documents, problems
from idmx_milter.protocol.capabilities import (
    DEFAULT_CACHE_AGE,
    MESSAGE_SIZE_FLOOR,
    RECIPIENTS_FLOOR,
    RECOMMENDED_PIN_AGE,
    VERSION,
    Capabilities,
    cache_lifetime,
)
from idmx_milter.protocol.response import Response

CLOCK_TOLERANCE = 60
# RFC 6068, for one address and without header fields
_MAILTO = re.compile(r"(?i:mailto):[^\s?,@]+@[^\s?,@]+")

DOCUMENT = Rule("capabilities", "capabilities §3", "the capabilities document is valid")
MEDIA_TYPE = Rule("capabilities-media-type", "capabilities §3", "it is application/json")
VERSIONS = Rule("versions", "capabilities §3", f"versions lists {VERSION}")
SIZE = Rule("size-floor", "capabilities §3", "max_message_size is at least 25 MiB")
RECIPIENTS = Rule("recipients-floor", "capabilities §3", "max_recipients is at least 100")
ABUSE = Rule("abuse-contact", "capabilities §3", "abuse_contact, if any, is one plain mailto: URI")
PIN = Rule("pin-age", "discovery §3.1", "discovery_pin_max_age is a week", "SHOULD")
CACHING = Rule("cache-control", "capabilities §4", "Cache-Control is max-age=3600", "SHOULD")
CLOCK = Rule("clock", "signing §3", "its clock and ours agree within a minute", "SHOULD")
UNKNOWN_VERSION = Rule("unknown-version", "errors §2", "an unknown version is refused")
LISTED_VERSIONS = Rule("refusal-lists-versions", "errors §2", "that refusal lists the versions")


def check_capabilities(report: ProbeReport, response: Response) -> Capabilities | None:
    try:
        if response.status != 200:
            raise ValueError(f"expected 200, got {describe(response)}")
        found = Capabilities.parse(response.body)
    except ValueError as error:
        report.check(DOCUMENT, str(error))
        return None
    report.check(DOCUMENT, None)
    report.check(MEDIA_TYPE, media_type_fault(response, "application/json"))
    contact, caching = found.abuse_contact, response.fields.get("cache-control", "")
    cached = "max-age" in caching.lower() and cache_lifetime(caching) == DEFAULT_CACHE_AGE
    for rule, holds, value in (
        (VERSIONS, VERSION in found.versions, list(found.versions)),
        (SIZE, found.max_message_size >= MESSAGE_SIZE_FLOOR, found.max_message_size),
        (RECIPIENTS, found.max_recipients >= RECIPIENTS_FLOOR, found.max_recipients),
        (ABUSE, contact is None or _MAILTO.fullmatch(contact), contact),
        (PIN, found.discovery_pin_max_age == RECOMMENDED_PIN_AGE, found.discovery_pin_max_age),
        (CACHING, cached, caching),
    ):
        report.check(rule, None if holds else f"it is {value!r}")
    if "date" in response.fields:
        offset = abs(response.clock_offset(time.time()))
        report.check(CLOCK, f"they are {offset:.0f} s apart" if offset > CLOCK_TOLERANCE else None)
    return found


async def check_unknown_version(session: ProbeSession, served: Capabilities) -> None:
    response = await session.ask(UNKNOWN_VERSION, "GET", "/v999/capabilities")
    if response and session.judge_refusal(UNKNOWN_VERSION, response, problems.UNSUPPORTED_VERSION):
        listed = documents.decode_object(response.body).get("versions")
        same = isinstance(listed, list) and sorted(listed, key=str) == sorted(served.versions)
        fault = f"expected {list(served.versions)}, got {listed}"
        session.report.check(LISTED_VERSIONS, None if same else fault)

"""Our sender domains whose mail went by SMTP for want of a published key."""

from pathlib import Path

from idmx_milter.outbound.notes import Note, Notes, read_notes
from idmx_milter.protocol.domain import Domain

NO_KEY_FOR = "there is no signing key for "
_FILE = "unsigned.json"


def no_key(domain: Domain) -> str:
    return f"{NO_KEY_FOR}{domain}; for a domain of yours, run 'postfix-idmx key new {domain}'"


def unsigned_domains(directory: Path) -> list[Note]:
    return read_notes(directory / _FILE)


def unsigned_log(directory: Path) -> Notes:
    return Notes(directory / _FILE)

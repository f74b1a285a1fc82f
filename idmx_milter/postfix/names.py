"""The names by which Postfix knows our parts. Socket paths start at the queue directory."""

import zlib

MILTER_SOCKET = "idmx/milter"
POLICY_SOCKET = "idmx/policy"
LMTP_SOCKET = "idmx/lmtp"
POLICY_MAP = "idmx"

TRANSPORT = "idmx"
FALLBACK_DOOR = "idmx-fallback"
FALLBACK_CLEANUP = "idmx-cleanup"
FALLBACK_TRANSPORT = "idmx-smtp"
INBOUND_DOOR = "idmx-in"

# Postfix schedules by next hop. Each lane is a link to the one LMTP socket, so a backlog
# for one domain does not stand in front of the others.
LANE_COUNT = 256


def lane(number: int) -> str:
    return f"idmx/lane/{number}"


def route_for(domain: str) -> str:
    """The transport(5) result for an IDMX domain."""
    return f"{TRANSPORT}:unix:{lane(zlib.crc32(domain.encode()) % LANE_COUNT)}"

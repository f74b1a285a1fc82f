"""The names by which Postfix knows our parts. Socket paths start at the queue directory."""

import re
import zlib

from idmx_milter.postfix.settings.syntax import Service, reference_to

MILTER_SOCKET = "idmx/milter"
POLICY_SOCKET = "idmx/routes"
FEED_SOCKET = "idmx/feed"  # on which the milter tells the policy daemon its routes
LMTP_SOCKET = "idmx/lmtp"
RECEIPT_SOCKET = "idmx/receipt"
FALLBACK_POLICY_SOCKET = "idmx/fallback"
KEEPER_SOCKET = "idmx-in/keeper"

TRANSPORT = "idmx"
RESOLVER = "idmx-rewrite"
FALLBACK_SMTPD = "idmx-fallback"
FALLBACK_CLEANUP = "idmx-cleanup"
FALLBACK_TRANSPORT = "idmx-smtp"
RECEIPT_HELO = "idmx-receipt"
INBOUND_SMTPD = "idmx-in"
INBOUND_DNSBLOG = "idmx-in-dnsblog"

# Empty in main.cf, where the operator's lists name them. Only services of ours set them.
HEADER_CHECKS_HOOK = "idmx_header_checks"
MILTER_MAPS_HOOK = "idmx_milter_maps"
HOOKS = (HEADER_CHECKS_HOOK, MILTER_MAPS_HOOK)
ROUTES_HOOK = "idmx_routes"
POLICY_TABLE = "memcache:idmx_policy"
NO_CHANGE = "static::"  # as a transport table
RESULTS_SECRET = "idmx_results_secret"

_OUR_SERVICE = re.compile(r"idmx(-fallback|-cleanup|-(rewrite|smtp|in)(-.+)?)?")

# What Postfix's SMTP client does to a message on its way out. The transport does it in
# its place, so the fallback must not do it again.
DELIVERY_REWRITES = (
    "generic_maps",
    "header_checks",
    "mime_header_checks",
    "nested_header_checks",
    "body_checks",
)
DELIVERY_STEPS = (*DELIVERY_REWRITES, "delivery_status_filter")

# Postfix schedules and logs by next hop. Each domain's is a link to the one LMTP socket, its lane,
# so its backlog does not stand in front of the others, and `relay=` names it.
LANES = "idmx/to"
# What sun_path holds. Postfix connects by the relative path, in a chroot or not.
_LONGEST_LANE = 107


def lane(domain: str) -> str:
    """A name that is too long loses its start."""
    if len(path := f"{LANES}/{domain}") > _LONGEST_LANE:
        start = f"{LANES}/{zlib.crc32(path.encode()):08x}_"
        return start + path[len(start) - _LONGEST_LANE :]
    return path


def route_for(domain: str) -> str:
    """The transport(5) result for an IDMX domain."""
    return f"{TRANSPORT}:unix:{lane(domain)}"


def clone_of(transport: str) -> str:
    """An SMTP client like that one, for mail that falls back."""
    return f"{FALLBACK_TRANSPORT}-{transport}"


def copied_resolver(name: str, usual: str) -> str:
    """The operator's rewrite service, given the one that the queue manager asks."""
    return usual if name == RESOLVER else name.removeprefix(f"{RESOLVER}-")


def is_our_table(table: str) -> bool:
    return POLICY_TABLE in table


def is_our_service(service: Service) -> bool:
    return bool(_OUR_SERVICE.fullmatch(service.name))


def is_our_milter(milter: str) -> bool:
    return MILTER_SOCKET in milter or bool(reference_to("idmx_milter").fullmatch(milter))

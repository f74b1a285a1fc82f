"""What Postfix would demand of a domain's MX, and whether an IDMX endpoint can meet it. No I/O.

IDMX always uses TLS 1.3 and checks the endpoint's certificate. What can be weaker than Postfix's
demand is the way in which the endpoint's name was found.
"""

from dataclasses import dataclass

from idmx_milter.postfix.settings.syntax import split_list, unbrace
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.protocol.domain import Domain, is_within

# With `dane`, whoever can forge an unsigned SVCB record can forge that domain's MX too.
_UNAUTHENTICATED = ("", "none", "may", "encrypt", "dane")
_USUAL_MATCH = {"verify": ["hostname"], "secure": ["nexthop", "dot-nexthop"]}
_INSIDE_THE_DOMAIN = ("nexthop", "dot-nexthop")
_PER_SITE = "verify (assumed, since smtp_tls_per_site is set)"


@dataclass(frozen=True)
class TlsDemand:
    policy: str  # as the operator wrote it
    names: tuple[str, ...] = ()  # Postfix's patterns for the names that it accepts
    dnssec_suffices: bool = False

    def accepts(self, target: str, domain: Domain, validated: bool) -> bool:
        return (validated and self.dnssec_suffices) or any(
            _matches(pattern, target, domain) for pattern in self.names
        )


def demand_of(policy: str | None, smtp: Settings) -> TlsDemand | None:
    """`policy` is the domain's entry in smtp_tls_policy_maps, if it has one."""
    policy = policy or _global_level(smtp)
    level, *rest = [unbrace(word) for word in split_list(policy)] or [""]
    if (level := level.lower()) in _UNAUTHENTICATED:
        return None
    if level == "dane-only":
        return TlsDemand(policy, dnssec_suffices=True)
    pairs = [(name.strip().lower(), v.strip()) for name, _, v in (w.partition("=") for w in rest)]
    # We can check neither a fingerprint nor a trust anchor of the operator's.
    if level not in _USUAL_MATCH or "tafile" in dict(pairs) or smtp["smtp_tls_trust_anchor_file"]:
        return TlsDemand(policy)
    names = [each for name, value in pairs if name == "match" for each in value.lower().split(":")]
    general = split_list(smtp[f"smtp_tls_{level}_cert_match"].lower(), ":, \t")
    if not names and general != _USUAL_MATCH[level]:
        names = general
    return TlsDemand(policy, tuple(names or _INSIDE_THE_DOMAIN), dnssec_suffices=True)


def _global_level(smtp: Settings) -> str:
    enforced = smtp.enabled("smtp_enforce_tls")
    level = smtp["smtp_tls_security_level"] or ("verify" if enforced else "")
    # That table overrides the level. Its keys may be MX hosts, so it may speak for any domain.
    per_site = smtp["smtp_tls_per_site"] and not smtp["smtp_tls_policy_maps"]
    return _PER_SITE if per_site and level.lower() in _UNAUTHENTICATED else level


def _matches(pattern: str, target: str, domain: Domain) -> bool:
    """As postconf(5) defines smtp_tls_verify_cert_match."""
    pattern = {"nexthop": domain, "dot-nexthop": f".{domain}", "hostname": target}.get(
        pattern, pattern
    )
    if pattern.startswith("."):
        return is_within(target, pattern[1:]) and target != pattern[1:]
    return target == pattern

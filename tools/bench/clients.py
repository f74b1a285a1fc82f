"""The ways in which mail is submitted. Each message has a recipient of its own."""

from concurrent.futures import ThreadPoolExecutor

from tests.lab import compose, new_tag, wait_for
from tests.lab.namespace import run

SUBMITTERS = 10
SIZE = 4096
_BODY = (b"X" * 78 + b"\r\n") * 52


def patience(count):
    """Seconds after which a run has failed."""
    return 60 + count / 5


def author(host):
    return f"alice@{host.domain}"


def message(host):
    return compose(author(host), new_tag(), _BODY)


def recipients_at(domains):
    return [f"{new_tag()}@{domain}" for domain in domains]


def submit(host, domain, count, size=SIZE):
    """By SUBMITTERS clients at one address, with a new connection for each message."""
    run(
        *("smtp-source", "-N", "-s", min(SUBMITTERS, count), "-m", count, "-l", size),
        *("-M", "client.test", "-f", author(host), "-t", f"bob@{domain}"),
        host.address,
        timeout=patience(count),
    )


def in_one_session(host, recipients, **session):
    with host.smtp(**session) as client:
        for recipient in recipients:
            client.sendmail(author(host), recipient, message(host))


def in_sessions(host, recipients, **session):
    """By SUBMITTERS clients, each of which keeps its connection."""
    shares = filter(None, (recipients[first::SUBMITTERS] for first in range(SUBMITTERS)))
    with ThreadPoolExecutor(SUBMITTERS) as pool:
        list(pool.map(lambda share: in_one_session(host, share, **session), shares))


def by_sendmail(host, recipients):
    """Returns once pickup has taken them all, since that is where a milter is asked."""
    for recipient in recipients:
        host.sendmail(recipient, message(host))
    maildrop = host.queue_dir / "maildrop"
    wait_for(lambda: not any(maildrop.iterdir()), "pickup", patience(len(recipients)))

"""Real Postfix, OpenDKIM, DNS and TLS in private namespaces. See docs/dev/development.md."""

from tests.lab.lab import OUTSIDE, Lab
from tests.lab.mail import Mail, compose, new_tag
from tests.lab.waiting import wait_for

__all__ = ["OUTSIDE", "Lab", "Mail", "compose", "new_tag", "wait_for"]

"""Eight widely used mail servers, each as a profile on real programs. `Stack` is their interface.

with StackLab() as lab:
    stack = lab.stack("mailcow", "example.test", users=("ann", "ben"))
    stack.switch_on(receives=True)
    lab.outside.wait_for_mail(stack.send("zoe@outside.test"))
"""

from tests.lab.stacks.lab import StackLab
from tests.lab.stacks.profiles import PROFILES

__all__ = ["PROFILES", "StackLab"]

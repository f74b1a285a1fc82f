"""Each row is a function of the rig and the plan that yields results."""

from dataclasses import dataclass, replace

from tools.bench import commands, growth, other_mail, speed, stacks, trace

ROWS = {
    row.__name__: row
    for row in (
        *(other_mail.legacy, speed.latency, speed.loopback, speed.distant, speed.remote),
        *(speed.mailing, speed.large, speed.recipients, speed.spread),
        *(other_mail.beside, other_mail.unknown, other_mail.dead),
        *(stacks.mailcow, commands.commands, trace.trace),
        *(growth.policy, growth.backlog, growth.stalled, growth.records, growth.memory),
    )
}


@dataclass(frozen=True)
class Plan:
    rounds: int = 3
    scale: float = 1
    quick: bool = False  # rows of bulk mail do not wait until the milter trusts a new route

    def scaled(self, amount):
        return max(1, round(amount * self.scale))

    def brief(self):
        """For a row whose time is mostly delays, and so varies little."""
        return replace(self, rounds=min(self.rounds, 2))

    def thorough(self):
        """For a row that looks for a small difference."""
        return replace(self, rounds=2 * self.rounds - 1)


QUICK = Plan(rounds=1, scale=0.1, quick=True)

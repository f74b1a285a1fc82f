"""Each row is a function of the rig and the plan that yields results."""

from dataclasses import dataclass

from tools.bench import growth, speed

ROWS = {
    row.__name__: row
    for row in (
        *(speed.latency, speed.distant, speed.loopback, speed.legacy, speed.large),
        *(growth.policy, growth.held, growth.stalled, growth.records, growth.memory),
    )
}


@dataclass(frozen=True)
class Plan:
    rounds: int = 5
    scale: float = 1

    def scaled(self, amount):
        return max(1, round(amount * self.scale))

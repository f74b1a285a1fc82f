from tools.fuzz import mail_targets, protocol_targets
from tools.fuzz.harness import Target

TARGETS = {
    name: value
    for module in (protocol_targets, mail_targets)
    for name, value in vars(module).items()
    if isinstance(value, Target)
}

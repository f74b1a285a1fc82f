"""Whether Postfix takes a stranger's mail."""

from collections.abc import Iterator

from idmx_milter.admin.doctor.finding import Finding, Subject, error, note, ok
from idmx_milter.admin.trials.ports import Outcome, try_ports
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.settings.values import port_of


def ports(subject: Subject) -> Iterator[Finding]:
    if not subject.postfix.is_running():
        return  # that is reported
    trials = try_ports(PostfixSnapshot(subject.postfix))
    public = {
        s.name for s in subject.settings.services if port_of(s) == 25 or s.command == "postscreen"
    }
    for name, trial in trials.items():
        if trial.outcome is Outcome.BROKEN:
            mend = "see the mail log for the cause; 'postfix-idmx setup --undo' takes our part out"
            yield error(f"{name}/inet takes no mail: {trial.said}", mend)
        elif name not in public:
            continue
        elif trial.outcome is Outcome.CLOSED:
            yield note(f"{name}/inet cannot be tried from here: {trial.said}")
        elif trial.outcome is Outcome.REFUSED:
            yield note(f"{name}/inet refused a session from this host: {trial.said}")
        elif trial.as_stranger:
            yield ok(f"{name}/inet takes a stranger's session up to DATA")
        else:
            yield note(
                f"{name}/inet takes a session up to DATA. A stranger's cannot be tried, because"
                " mynetworks has every address of this host"
            )

"""Follows the test message through the ledger, the queue and the log, and says how it ended."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from idmx_milter.admin.send.log import LoggedEnd, LogTrail
from idmx_milter.admin.send.message import TrialMessage
from idmx_milter.admin.send.queue import AT_REST, QueueTrail
from idmx_milter.config.model import Config
from idmx_milter.outbound.control import ask_daemon
from idmx_milter.outbound.delivery import schema
from idmx_milter.outbound.delivery.state import Delivery, Recipient, State
from idmx_milter.postfix.queue import Queued, can_list
from idmx_milter.postfix.settings.instance import Postfix, PostfixError
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.database import open_read_only
from idmx_milter.runtime.errors import OperatorError

_PAUSE = 0.1
# One listing can miss mail that changes queues, and the ledger and the log are written late.
_GONE_AFTER = 1
_NOT_BROUGHT = (
    "Postfix did not give it to the IDMX transport. It remembers an address's old route for"
    " 30 seconds; if that is not the cause, run 'postfix-idmx doctor'"
)

Outcome = Literal["delivered", "refused", "deferred", "partial", "unknown"]


@dataclass(frozen=True)
class Step:
    seconds: float  # since the start
    text: str


@dataclass(frozen=True)
class Member:
    """One of the addresses that an alias led to."""

    address: str
    outcome: Outcome
    answer: str
    over_idmx: bool

    @classmethod
    def of(cls, end: LoggedEnd) -> "Member":
        return cls(end.address, "delivered" if end.sent else "refused", end.text, end.over_idmx)


@dataclass(frozen=True)
class Ending:
    outcome: Outcome
    answer: str
    over_idmx: bool
    reason_for_smtp: str | None
    members: tuple[Member, ...] = ()


class Journey:
    def __init__(self, config: Config, message: TrialMessage, tell: Callable[[Step], None]) -> None:
        self._config, self._message, self._tell = config, message, tell
        self._postfix = Postfix(config.postfix_dir)
        self._settings = self._postfix.settings()
        self._log = LogTrail(message, self._settings)
        self._queue = QueueTrail(message, self._postfix)
        self._began = self._last_step_at = time.time()
        self._told: set[str] = set()
        self._reason_for_smtp: str | None = None
        self._in_ledger = False
        self._resting_since: float | None = None

    def run(self, patience: float) -> Ending:
        if not self._postfix.is_running():
            raise PostfixError("Postfix is not running, so nothing was sent")
        self._look_up(patience)
        self._message.submit(self._postfix)
        self._step(
            f"Submitted with sendmail, as <{self._message.tag}@{self._message.sender.domain}>"
        )
        deadline, gone_since = time.monotonic() + patience, None
        while (looked_at := time.monotonic()) < deadline:
            self._log.read()
            for queue_id in (known_ids := self._log.queue_ids()):
                self._queued_as(queue_id)
            copies = self._queue.copies(known_ids) if can_list(self._settings) else []
            if ending := self._from_ledger() or self._from_queue(copies):
                return ending
            if copies:
                gone_since = None
            elif gone_since is None:
                gone_since = time.monotonic()
            elif looked_at - gone_since > _GONE_AFTER and (ending := self._from_log(gone_since)):
                return ending
            time.sleep(max(_PAUSE, time.monotonic() - looked_at))  # a long queue is listed rarely
        text = f"there was no result within {patience:g} s; 'mailq' and the mail log tell more"
        return self._ending("unknown", text)

    def _look_up(self, patience: float) -> None:
        """Puts the route in place, as the milter does for a person's message."""
        domain = self._message.recipient.domain
        try:
            found = ask_daemon(self._settings.socket_directory, domain, False, patience)
        except OperatorError as error:
            self._reason_for_smtp = str(error)
        else:
            if found is None:
                self._reason_for_smtp = "'postfix-idmx milter' is not running"
            elif found["route"] != "idmx":
                self._reason_for_smtp = found["reason"]
            else:
                self._step(f"{domain} takes IDMX at {found['reason']}")
                return
        self._step(f"No IDMX route was made for {domain}: {self._reason_for_smtp}")

    def _from_ledger(self) -> Ending | None:
        connection = open_read_only(schema.ledger_path(self._config), schema.MIGRATIONS)
        if connection is None:
            return None
        with contextlib.closing(connection):
            if connection.execute("PRAGMA user_version").fetchone()[0] < len(schema.MIGRATIONS):
                return None  # the milter of this release has yet to start
            deliveries = schema.tagged(connection, self._message.tag)
        for saved_at, delivery in deliveries:
            recipient = delivery.recipients.get(str(self._message.recipient))
            if recipient and (ending := self._follow(delivery, recipient, saved_at)):
                return ending
        return None

    def _follow(self, delivery: Delivery, recipient: Recipient, at: float) -> Ending | None:
        self._in_ledger = True
        history, said = recipient.history, f"{recipient.dsn} {recipient.text}"
        if delivery.queue_id:
            self._queued_as(delivery.queue_id, history.first_attempt if history else at)
        if history and delivery.peer:
            attempt = "Signed; connecting to {0}[{2}]:{1}".format(*delivery.peer)
            self._step(attempt, history.first_attempt)
        if recipient.state is State.HANDED_OVER:
            handed, _, self._reason_for_smtp = recipient.text.partition(": ")
            self._step(f"Fell back to SMTP: {self._reason_for_smtp}", at)
            self._queued_as(handed.split()[-1], at)
        elif recipient.final:
            outcome: Outcome = "delivered" if recipient.state is State.ACCEPTED else "refused"
            return self._ending(outcome, said, over_idmx=True, at=at)
        elif recipient.pause or (recipient.state is State.PENDING and history and history.failures):
            return self._ending("deferred", said, over_idmx=True, at=at)
        return None

    def _from_queue(self, copies: list[Queued]) -> Ending | None:
        for copy in copies:
            if copy.queue in AT_REST:
                self._queued_as(copy.queue_id)
            if copy.queue == "hold":
                return self._ending("deferred", f"Postfix has put {copy.queue_id} on hold")
            for address, reason in copy.recipients if copy.queue == "deferred" else ():
                if self._message.is_for(address):
                    return self._ending("deferred", reason)
        if any(copy.queue != "deferred" for copy in copies):
            return None
        self._log.read()
        members = self._log.members()
        waiting = {
            a.lower(): why for c in copies for a, why in c.recipients if a.lower() in members
        }
        if not waiting:
            return None
        self._resting_since = self._resting_since or time.monotonic()
        if time.monotonic() - self._resting_since < _GONE_AFTER:
            return None  # the log may not yet tell of the other members
        ended = [Member.of(end) for end in self._log.ends() if end.address not in waiting]
        return self._alias_ending(
            ended + [Member(a, "deferred", waiting[a], False) for a in waiting]
        )

    def _from_log(self, gone_since: float) -> Ending | None:
        at = time.time() - (time.monotonic() - gone_since)
        ends = self._log.ends()
        if any(end.address and not self._message.is_for(end.address) for end in ends):
            return self._alias_ending(list(map(Member.of, ends)), at)
        if ends:
            end = next((end for end in ends if not end.sent), ends[-1])
            if end.over_idmx:
                return self._ending("delivered" if end.sent else "refused", end.text, True, at)
            if not (self._reason_for_smtp or self._in_ledger):
                self._reason_for_smtp = _NOT_BROUGHT if end.sent else None
            return self._ending("delivered" if end.sent else "refused", end.text, at=at)
        if self._in_ledger and not self._reason_for_smtp:
            return None  # the milter's request is under way
        if self._log.queue_ids() or not can_list(self._settings):
            return None
        text = "it has left the queue, and only the mail log, which cannot be read here, knows how"
        return self._ending("unknown", text, at=at)

    def _alias_ending(self, found: list[Member], at: float | None = None) -> Ending:
        """The route that was looked up is the alias's, and says nothing of its members."""
        members = tuple(replace(each, answer=sanitize(each.answer, 600)) for each in found)
        for each in members:
            how = " over IDMX" if each.over_idmx else ""
            self._step(f"{each.outcome.capitalize()}{how}: {each.address}: {each.answer}", at)
        outcomes = [each.outcome for each in members]
        outcome: Outcome = "deferred" if "deferred" in outcomes else outcomes[0]
        if 0 < (delivered := outcomes.count("delivered")) < len(members):
            outcome = "partial"
        answer = f"{delivered} of {len(members)} addresses" if members[1:] else members[0].answer
        return Ending(outcome, answer, all(each.over_idmx for each in members), None, members)

    def _ending(
        self, outcome: Outcome, answer: str, over_idmx: bool = False, at: float | None = None
    ) -> Ending:
        answer = sanitize(answer, 600)
        self._step(f"{outcome.capitalize()}: {answer}", at)
        return Ending(outcome, answer, over_idmx, None if over_idmx else self._reason_for_smtp)

    def _queued_as(self, queue_id: str, at: float | None = None) -> None:
        self._step(f"Postfix has it as {queue_id}", at)

    def _step(self, text: str, at: float | None = None) -> None:
        """Each is told once. `at` is when it happened, if that is known."""
        if text not in self._told:
            self._told.add(text)
            self._last_step_at = max(self._last_step_at, at or time.time())
            self._tell(Step(round(self._last_step_at - self._began, 2), sanitize(text, 700)))

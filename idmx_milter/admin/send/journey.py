"""Follows the test message through the ledger, the queue and the log, and says how it ended."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from idmx_milter.admin.send.message import TrialMessage
from idmx_milter.admin.send.queue import QueueTrail
from idmx_milter.admin.trace.events import Kind
from idmx_milter.admin.trace.log import UnreadableLog
from idmx_milter.admin.trace.query import Query
from idmx_milter.admin.trace.search import find_timelines
from idmx_milter.admin.trace.source import open_log
from idmx_milter.admin.trace.timeline import Result, Timeline
from idmx_milter.admin.trace.waits import AT_REST, find_queue_file
from idmx_milter.config.model import Config
from idmx_milter.outbound.control import ask_daemon
from idmx_milter.outbound.delivery import schema
from idmx_milter.outbound.delivery.state import Delivery, Recipient, State
from idmx_milter.postfix.queue import can_list
from idmx_milter.postfix.settings.instance import Postfix, PostfixError
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.database import open_read_only
from idmx_milter.runtime.errors import OperatorError

_PAUSE = 0.1
# One listing can miss mail that changes queues, and the ledger and the log are written late.
_SETTLED_AFTER = 1
_MOST_TIMELINES = 10
_TIME_ZONES = 86_400  # a line in maillog_file has the time zone of the process that wrote it
_NOT_BROUGHT = (
    "Postfix did not give it to the IDMX transport. It remembers an address's old route for"
    " 30 seconds; if that is not the cause, run 'postfix-idmx doctor'"
)
_STATUSES = {Kind.DELIVERED: "sent", Kind.REFUSED: "bounced"}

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
    def of(cls, result: Result) -> "Member":
        event = result.event
        if not result.is_final:
            answer = event.text if event.kind is Kind.DEFERRED else _on_hold(result.copy.queue_id)
            return cls(result.address, "deferred", sanitize(answer, 600), event.over_idmx)
        status = _STATUSES.get(event.kind, event.kind)
        answer = f"{status}, relay {event.peer}: {event.text}" if event.peer else event.text
        outcome: Outcome = "delivered" if event.kind is Kind.DELIVERED else "refused"
        return cls(result.address, outcome, sanitize(answer, 600), event.over_idmx)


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
        deadline = time.monotonic() + patience
        while (looked_at := time.monotonic()) < deadline:
            timeline = self._timeline()
            for queue_id in timeline.queue_ids if timeline else ():
                self._queued_as(queue_id)
            ending = self._from_ledger() or (
                self._from_log(timeline) if timeline else self._from_queue()
            )
            if ending:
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

    def _timeline(self) -> Timeline | None:
        query = Query(self._message.message_id.strip("<>"))
        file = self._settings["maillog_file"]
        try:
            with open_log(file, self._began - (_TIME_ZONES if file else 1)) as log:
                timelines, _ = find_timelines(log, query, _MOST_TIMELINES)
        except UnreadableLog:
            return None
        return timelines[0] if timelines else None  # any other is a copy that has come back

    def _from_log(self, timeline: Timeline) -> Ending | None:
        files = (
            find_queue_file(self._settings, c.queue_id) for c in timeline.copies if not c.has_end
        )
        results = timeline.results(timeline.members_of(str(self._message.recipient)))
        resting = bool(results) and all(file and file.queue in AT_REST for file in files)
        if not (at := self._settled_at(resting)):
            return None
        members = tuple(map(Member.of, results))
        if any(each.address and not self._message.is_for(each.address) for each in members):
            return self._alias_ending(members, at)
        end = members[0]
        if end.outcome == "delivered" and not (self._reason_for_smtp or self._in_ledger):
            self._reason_for_smtp = _NOT_BROUGHT
        return self._ending(end.outcome, end.answer, end.over_idmx, at)

    def _from_queue(self) -> Ending | None:
        """For want of a log."""
        if not can_list(self._settings):
            return None
        for copy in (copies := self._queue.copies()):
            if copy.queue in AT_REST:
                self._queued_as(copy.queue_id)
            if copy.queue == "hold":
                return self._ending("deferred", _on_hold(copy.queue_id))
            for address, reason in copy.recipients if copy.queue == "deferred" else ():
                if self._message.is_for(address):
                    return self._ending("deferred", reason)
        under_way = self._in_ledger and not self._reason_for_smtp
        if not (at := self._settled_at(not copies and not under_way)):
            return None
        text = "it has left the queue, and only the mail log, which cannot be read here, knows how"
        return self._ending("unknown", text, at=at)

    def _settled_at(self, resting: bool) -> float | None:
        """When the message came to rest, once it has stayed so for long enough."""
        self._resting_since = (self._resting_since or time.time()) if resting else None
        if self._resting_since and time.time() - self._resting_since > _SETTLED_AFTER:
            return self._resting_since
        return None

    def _alias_ending(self, members: tuple[Member, ...], at: float) -> Ending:
        """The route that was looked up is the alias's, and says nothing of its members."""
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


def _on_hold(queue_id: str) -> str:
    return f"Postfix has put {queue_id} on hold"

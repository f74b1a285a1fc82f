"""Random lives of a delivery, beside a receiver that keeps its own record."""

import itertools
from collections import Counter, defaultdict

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from idmx_milter.outbound.delivery import events as e
from idmx_milter.outbound.delivery import schema
from idmx_milter.outbound.delivery.machine import Facts, GiveUp, HandOver, Post, Wait, apply, plan
from idmx_milter.outbound.delivery.state import Delivery, Request, State
from idmx_milter.protocol.body import Framing
from idmx_milter.protocol.outcome import Kind, Outcome
from idmx_milter.protocol.schedule import Schedule

NAMES = ["a@b.test", "b@b.test", "c@b.test"]
USUAL = Schedule()
LONGEST_REQUEST = 3 * 3600
facts = st.sampled_from(
    [{}] * 5
    + [{"smtp_preferred": "r"}, {"rerouted": "r"}, {"smtp_demanded": dict.fromkeys(NAMES, "r")}]
)
# What becomes of one POST, and the outcome that the sender records for it.
FATES = {
    "no connection": Kind.UNREACHABLE,
    "503": Kind.UNREACHABLE,
    "429": Kind.UNSETTLED,
    "answer lost": Kind.UNREACHABLE,
    "crash": None,
    "answered": None,
}
RESULTS = [Kind.ACCEPTED, Kind.REJECTED, Kind.DEFERRED]


def through_the_ledger(delivery):
    columns = {
        **{
            name: getattr(delivery, name) for name in ("fingerprint", "domain", "token", "queue_id")
        },
        "head": delivery.head,
        "wake_at": delivery.due,
        "state": schema.encode_state(delivery),
    }
    return schema.decode(columns)


class Lives(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.now = 1_800_000_000.0
        self.delivery = Delivery(b"", "b.test", "", (0, 0), "token")
        self.keys = map("k{}".format, itertools.count())
        self.records = {}  # the receiver's results, by endpoint and key
        self.copies = Counter()  # in its mailboxes
        self.heard_accepted = set()
        self.unanswered = {}  # for each name, the last POST that may have delivered it
        self.turned_away = set()  # deferred or throttled
        self.first_tried = {}
        self.failed = Counter()
        self.last_wait = {}

    def apply(self, event):
        self.delivery = apply(self.delivery, event)

    def timing(self):
        return e.Timing(USUAL, self.now, self.now, 0.5)

    @rule(seconds=st.sampled_from([1, 70, 3600, 7300, 86_400, 5 * 86_400]))
    def time_passes(self, seconds):
        self.now += seconds

    @rule()
    def restart(self):
        self.delivery = through_the_ledger(self.delivery)

    @rule()
    def postfix_hears(self):
        self.apply(e.Reported(self.delivery.recipients, "Q"))

    @rule(
        names=st.lists(st.sampled_from(NAMES), min_size=1, unique=True),
        facts=facts,
        has_slot=st.sampled_from([True, True, False]),
        smtp_takes_it=st.booleans(),
        data=st.data(),
    )
    def postfix_brings(self, names, facts, has_slot, smtp_takes_it, data):
        self.apply(e.Brought(names, "Q", self.now))
        due = self.follow_plan(names, facts)
        if due and not has_slot:
            self.pause(due, e.NotAttempted(due, "4.4.5", "no slot", self.timing()))
        elif due:
            self.attempt(due, data)
            self.follow_plan(due, facts)
        leaving = [n for n in names if self.delivery.recipients[n].state is State.TO_SMTP]
        if smtp_takes_it:
            self.apply(e.HandedOver(leaving, "Q2"))
        else:
            self.pause(leaving, e.HandOverFailed(leaving, "451", self.timing()))

    def follow_plan(self, names, facts):
        actions = plan(self.delivery, names, Facts(USUAL, **facts), self.now)
        for name, action in actions.items():
            pending = self.delivery.recipients[name].state is State.PENDING
            if isinstance(action, HandOver) and pending:
                self.check_smtp_is_allowed(name, facts)
                self.apply(e.LeftToSmtp([name], action.reason))
                self.last_wait.pop(name, None)
            elif isinstance(action, GiveUp):
                assert self.now - self.first_tried[name] >= USUAL.give_up
                self.apply(e.Expired([name]))
            elif isinstance(action, Wait) and action.reason:
                self.pause([name], e.NotAttempted([name], "4.4.4", action.reason, self.timing()))
        return [name for name, action in actions.items() if action == Post()]

    def check_smtp_is_allowed(self, name, facts):
        if "smtp_demanded" not in facts:
            assert name not in self.turned_away
            if name in self.unanswered:
                assert self.now - self.first_tried[name] >= USUAL.fallback_window

    def pause(self, names, event):
        """Nothing else has happened to them since the last one, or `last_wait` would be gone."""
        self.apply(event)
        for name in names:
            wait = self.delivery.recipients[name].pause.until - self.now
            assert self.last_wait.get(name, 0) <= wait <= USUAL.longest_delay
            self.last_wait[name] = wait

    def attempt(self, names, data):
        by_key = defaultdict(list)
        for name in names:
            by_key[self.delivery.recipients[name].request].append(name)
            self.last_wait.pop(name, None)
        for key, same in by_key.items():
            if key is None:
                key = self.open_request(same)
            self.post(key, same, data)

    def open_request(self, names):
        key = next(self.keys)
        request = Request(key, Framing(key, b"{}"), tuple(names))
        self.apply(e.RequestOpened(request, f"head {key}".encode(), self.now))
        first = min(self.first_tried.get(name, self.now) for name in names)
        self.first_tried |= dict.fromkeys(names, first)
        most = max(self.failed[name] for name in names)
        for name in names:
            self.failed[name] = most
        return key

    def post(self, key, names, data):
        request = self.delivery.requests[key]
        endpoint = request.in_doubt_at or data.draw(st.sampled_from(["one", "two"]))
        sent = (key, request.framing, self.delivery.head_of(key), endpoint)
        assert sent[2] == f"head {key}".encode()
        assert all(self.unanswered.get(name, sent) == sent for name in names)
        self.apply(e.Posting(key, endpoint, (endpoint, 443, "192.0.2.1")))
        fate = data.draw(st.sampled_from(list(FATES)))
        if fate in ("no connection", "503", "429"):
            self.apply(e.NotTaken(key))
        else:
            results = self.receive(endpoint, request, data)
            self.unanswered |= dict.fromkeys(names, sent)
        if fate == "crash":
            self.restart()
            return
        kinds = {name: FATES[fate] or results[name] for name in names}
        wait = data.draw(st.sampled_from([0, LONGEST_REQUEST])) if fate == "429" else 0
        outcomes = {name: Outcome(kind, "4.0.0", "", wait) for name, kind in kinds.items()}
        self.apply(e.Attempted(outcomes, self.timing()))
        for name, kind in kinds.items():
            if fate == "answered":
                del self.unanswered[name]
            if kind is Kind.ACCEPTED:
                self.heard_accepted.add(name)
            elif kind is not Kind.REJECTED:
                self.failed[name] += 1
            if kind in (Kind.DEFERRED, Kind.UNSETTLED):
                self.turned_away.add(name)

    def receive(self, endpoint, request, data):
        if (endpoint, request.key) not in self.records:
            results = {name: data.draw(st.sampled_from(RESULTS)) for name in request.recipients}
            self.records[endpoint, request.key] = results
            self.copies.update(name for name, kind in results.items() if kind is Kind.ACCEPTED)
        return self.records[endpoint, request.key]

    @invariant()
    def accepted_only_after_its_own_accepted(self):
        states = self.delivery.recipients
        assert {n for n, r in states.items() if r.state is State.ACCEPTED} == self.heard_accepted

    @invariant()
    def idmx_delivers_once(self):
        assert set(self.copies.values()) <= {1}

    @invariant()
    def only_real_attempts_count_as_failures(self):
        for name, recipient in self.delivery.recipients.items():
            assert (recipient.history.failures if recipient.history else 0) == self.failed[name]

    @invariant()
    def each_wait_is_as_long_as_its_failures_call_for(self):
        for recipient in self.delivery.recipients.values():
            past = recipient.history
            if past and past.last_attempt and past.due < past.first_attempt + USUAL.give_up:
                usual = USUAL.delay(past.failures - 1)
                assert past.due - past.last_attempt in (usual, LONGEST_REQUEST)

    @invariant()
    def unfinished_mail_is_woken(self):
        if not all(recipient.finished for recipient in self.delivery.recipients.values()):
            assert self.delivery.due <= self.now + LONGEST_REQUEST


TestLives = Lives.TestCase
TestLives.settings = settings(max_examples=150, stateful_step_count=25)

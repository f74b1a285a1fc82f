"""Finds the messages that a query names.

A log is long, so it is searched as a whole only for the query, and only until enough is found. From
each line found, its copy is read, and from each copy those before and after it, on nearby pages.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing

from idmx_milter.admin.trace.copies import Copy, is_boundary, may_go_to_filter, split_into_copies
from idmx_milter.admin.trace.events import Event, Kind, parse
from idmx_milter.admin.trace.log import Line, Log
from idmx_milter.admin.trace.query import Query
from idmx_milter.admin.trace.timeline import Timeline, join

_NEAR = 2  # pages
_MOST_RELATIVES = 20  # for each lead, since any number of messages can have one Message-ID
_LARGEST_BATCH = 1000

Lead = tuple[str, Line]  # a word, and the line near which it is looked for


def find_timelines(log: Log, query: Query, most: int) -> tuple[list[Timeline], bool]:
    """The latest, oldest first, and whether there are more."""
    search, timelines = _Search(log), list[Timeline]()
    with closing(log.find(query.words, newest_first=True)) as lines:
        found = filter(query.matches, _events(lines))
        while len(timelines) <= most and (batch := _batch(found, most + 1 - len(timelines))):
            timelines = search.add(batch)
    return sorted(timelines[:most], key=lambda each: each.copies[0].first), len(timelines) > most


def _batch(events: Iterator[Event], messages: int) -> list[Event]:
    batch, seen = [], set()
    for event in itertools.islice(events, _LARGEST_BATCH):
        batch.append(event)
        seen.add(event.queue_id or event.request_id or event.line)
        if len(seen) == messages:
            break
    return batch


class _Search:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._found: list[Event] = []
        self._copy_of: dict[Event, Copy] = {}
        self._followed: set[Copy] = set()
        self._mentions: dict[tuple[str, int], list[Event]] = {}  # by word and page

    def add(self, found: list[Event]) -> list[Timeline]:
        """The timelines of all that has been found, in that order."""
        self._found += found
        self._read_copies(found)
        while True:
            joined = {c: each for each in join(set(self._copy_of.values())) for c in each.copies}
            timelines = list(dict.fromkeys(joined[self._copy_of[e]] for e in self._found))
            fresh = {copy for each in timelines for copy in each.copies} - self._followed
            if not fresh:
                return _without_reports(timelines)
            self._followed |= fresh
            leads = [lead for copy in fresh for lead in _one_for_each_page(_leads(copy))]
            self._fetch(leads)
            self._read_copies([event for lead in leads for event in self._relatives(lead)])

    def _read_copies(self, events: Collection[Event]) -> None:
        self._fetch((e.queue_id, e.line) for e in events if e.queue_id and e not in self._copy_of)
        while events := [event for event in events if event not in self._copy_of]:
            # One for each queue ID at a time: the others most often belong to the same copy.
            anchors = {event.queue_id or event.line: event for event in events}.values()
            known = {anchor: [anchor, *self._own_lines_near(anchor)] for anchor in anchors}
            copies = {anchor: _copy_with(anchor, known[anchor]) for anchor in anchors}
            queued = [anchor for anchor in anchors if anchor.queue_id]
            self._read_on({a: known[a] for a in queued if not copies[a].has_beginning}, back=True)
            self._read_on({a: known[a] for a in queued if not copies[a].has_end}, back=False)
            for anchor in anchors:
                copy = _copy_with(anchor, known[anchor])
                self._copy_of |= dict.fromkeys(copy.events, copy)

    def _own_lines_near(self, anchor: Event) -> list[Event]:
        near = self._near((anchor.queue_id, anchor.line)) if anchor.queue_id else []
        return [event for event in near if event.queue_id == anchor.queue_id]

    def _read_on(self, known: dict[Event, list[Event]], back: bool) -> None:
        """Adds to what is known of each copy, up to its beginning or its end."""
        if not (unfinished := {anchor.queue_id: anchor for anchor in known}):
            return
        pages, words = [anchor.line.page for anchor in known], [f"{i}: " for i in unfinished]
        first, last = (None, max(pages)) if back else (min(pages), None)
        with closing(self._log.find(words, first, last, newest_first=back)) as lines:
            for event in _events(lines):
                anchor = unfinished.get(event.queue_id)
                if anchor and (event < anchor if back else event > anchor):
                    known[anchor].append(event)
                    if is_boundary(event):
                        del unfinished[event.queue_id]
                    if not unfinished:
                        return

    def _fetch(self, leads: Iterable[Lead]) -> None:
        """One search for each run of pages."""
        wanted: dict[int, set[str]] = defaultdict(set)
        for word, line in leads:
            for page in _pages_near(line):
                if (word, page) not in self._mentions:
                    self._mentions[word, page] = []
                    wanted[page].add(word)
        for _, run in itertools.groupby(enumerate(sorted(wanted)), lambda each: each[1] - each[0]):
            pages = [page for _, page in run]
            words = {word for page in pages for word in wanted[page]}
            for event in _events(self._log.find(words, pages[0], pages[-1])):
                for word in wanted.get(event.line.page, ()):
                    if word in event.line.text:
                        self._mentions[word, event.line.page].append(event)

    def _near(self, lead: Lead) -> list[Event]:
        word, line = lead
        return [event for page in _pages_near(line) for event in self._mentions[word, page]]

    def _relatives(self, lead: Lead) -> list[Event]:
        word, line = lead
        named = [
            event
            for event in self._near(lead)
            if word in (event.queue_id, event.next_id, event.earlier_id, event.message_id)
        ]
        named.sort(key=lambda event: abs(event.line.time - line.time))
        nearest = list(dict.fromkeys(event.queue_id for event in named))[:_MOST_RELATIVES]
        return [event for event in named if event.queue_id in nearest]


def _leads(copy: Copy) -> Iterator[Lead]:
    """To the copies that this one may have come from, or led to."""
    if not copy.queue_id:
        return
    yield copy.queue_id, copy.first.line
    if copy.first.earlier_id:
        yield copy.first.earlier_id, copy.first.line
    if copy.may_be_from_filter and copy.message_id:
        yield copy.message_id, copy.first.line
    for event in copy.events:
        if event.next_id:
            yield event.next_id, event.line
        elif event.kind in (Kind.DELIVERED, Kind.REQUEUED):
            yield copy.queue_id, event.line
            if may_go_to_filter(event) and copy.message_id:
                yield copy.message_id, event.line


def _one_for_each_page(leads: Iterable[Lead]) -> Iterable[Lead]:
    """A mailing has the same lead for each of its recipients."""
    return {(word, line.page): (word, line) for word, line in leads}.values()


def _without_reports(timelines: list[Timeline]) -> list[Timeline]:
    return [each for each in timelines if not any(map(each.is_report_on, timelines))]


def _copy_with(anchor: Event, events: list[Event]) -> Copy:
    return next(copy for copy in split_into_copies(events) if anchor in copy.events)


def _pages_near(line: Line) -> range:
    return range(line.page - _NEAR, line.page + _NEAR + 1)


def _events(lines: Iterable[Line]) -> Iterator[Event]:
    return filter(None, map(parse, lines))

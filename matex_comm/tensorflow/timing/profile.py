"""Shares the wall time of recorded steps out among ops, input, waits and the script's Python."""

import bisect
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from matex_comm.forecast.costs import OPTIMIZER, Cost, Kind, Place
from matex_comm.runtime import world
from matex_comm.tensorflow.graphs import updates
from matex_comm.tensorflow.sessions import unseen
from matex_comm.tensorflow.timing import places, steps
from matex_comm.tensorflow.timing.recording import Event, Recording
from matex_comm.tensorflow.timing.steps import Call

_OP_SECONDS = 1e-5  # of any op, this much is the same for fewer rows
_GAP_SECONDS = 1e-3  # a call that shows no op for longer is at work unseen, as under XLA
_CONTAINERS = re.compile("(While|If|Case|PartitionedCall)$")
_PRODUCTS = re.compile("MatMul|Conv[23]|Einsum|CoreProduct|CoreConvolution")
_FETCH = re.compile(r"IteratorGetNext\w*Op::DoCompute")
_HAND_OVER = ("MatexAgree", "MatexShare", "MatexDeal")
_LABELS = {
    Kind.EAGER: "eager TensorFlow",
    Kind.PREDICT: "preparing predict or evaluate",
    Kind.PYTHON: "Python",
    Kind.OVERHEAD: "starting steps and ops",
    Kind.INPUT: "input",
    Kind.LOADING: "input",
    Kind.WAIT: "collectives",
}
# Of all that runs at one moment, the first of these levels has the time, with the pipeline.
_KNOWN, _VAGUE, _WAITING, _CALL, _PIPELINE = range(5)


class _Work(NamedTuple):
    kind: Kind | None  # None: divided as far as its call's arithmetic is
    call: Call | None = None
    op: str = ""


_PYTHON = _Work(Kind.PYTHON)
_Span = tuple[float, float, int, _Work]  # from, to, and at which level


class Profile:
    def __init__(self, moments: list[float], recording: Recording, watch: steps.Watch) -> None:
        self.moments, self._watch = moments, watch
        self._calls = [call for call in watch.calls if call.end <= moments[-1]]
        self._begins = [call.begin for call in self._calls]
        self._input = _Work(Kind.LOADING if watch.input_is_divided else Kind.INPUT)
        self._products: dict[tuple[Any, Kind], float] = defaultdict(float)  # seconds, by source
        spans = [span for event in recording.events() for span in self._spans(event)]
        spans += [(c.begin, c.end, _CALL, _Work(None, c)) for c in self._calls]
        self._seconds: dict[_Work, float] = defaultdict(float)
        self.shared: list[tuple[float, Kind, float]] = []  # when an update or loading took how long
        python: list[float] = []  # the moments at which it begins and ends, in turn
        for begin, end, works in _sweep(spans, moments[0], moments[-1]):
            for work in works:
                self._seconds[work] += (end - begin) / len(works)
                if work.kind in (Kind.UPDATE, Kind.LOADING):
                    self.shared.append((end, work.kind, (end - begin) / len(works)))
            python += (begin, end) if _PYTHON in works else ()
        self._samples = Counter(
            (sample.kind, sample.line)
            for sample in recording.samples
            if bisect.bisect(python, sample.at) % 2
        )

    def costs(self, line: str, located: bool = True) -> list[Cost]:
        """`line` stands in where none is known. Finding the ops' own takes far the longest."""
        found = self._locate() if located else {}
        costs = []
        for work, seconds in self._seconds.items():
            for kind, place, share in self._parts(work, found):
                place = place._replace(line=place.line or (work.call.line if work.call else line))
                costs.append(Cost(kind, place, share * seconds / (len(self.moments) - 1)))
        return costs

    def _parts(
        self, work: _Work, found: dict[tuple[Any, str], Place]
    ) -> Iterator[tuple[Kind, Place, float]]:
        kind, call, op = work
        if work is _PYTHON:
            samples = self._samples or Counter([(Kind.OVERHEAD, "")])
            for (doing, line), count in samples.items():
                yield doing, Place(_LABELS[doing], line), count / samples.total()
        elif call is None:
            assert kind
            yield kind, Place(_LABELS[kind], self._watch.input_line * (work == self._input)), 1
        else:
            label = _LABELS.get(kind or Kind.WHOLE, "other ops")
            place = found.get((call.source, op)) or Place(label, "")
            if op == updates.UPDATE:
                lines = (each.line for each in found.values() if each.label == OPTIMIZER)
                place = Place(OPTIMIZER, next(lines, ""))
            share = call.divided / call.arithmetic if call.arithmetic else 0
            if kind is None:
                yield Kind.DIVIDED, place, share
            if kind in (None, Kind.WHOLE) and call.arithmetic and not share:
                yield Kind.FEW_ROWS, place._replace(line=call.line), 1
            elif kind in (None, Kind.WHOLE):
                yield Kind.WHOLE, place, 1 if kind else 1 - share
            elif kind is Kind.DIVIDED:
                yield kind, place, (spread := self._spread(call))
                yield Kind.FEW_ROWS, place._replace(line=call.line), 1 - spread
            elif kind:
                yield kind, place, 1

    def _spread(self, call: Call) -> float:
        """How far a call's divided ops are spread over all ranks, where some may be replicas. The
        arithmetic's share tells, once the products that run whole are allowed for."""
        whole, divided = (self._products[call.source, kind] for kind in (Kind.WHOLE, Kind.DIVIDED))
        if not (divided and call.arithmetic):
            return 1
        divided *= world.current().size
        return min(call.divided / call.arithmetic * (divided + whole) / divided, 1)

    def _locate(self) -> dict[tuple[Any, str], Place]:
        names = defaultdict(set)
        for work in self._seconds:
            if work.call and work.op:
                names[work.call.source].add(work.op)
        return {
            (source, name): place
            for source in names
            for name, place in self._watch.atlas.locate(source, names[source]).items()
        }

    def _spans(self, event: Event) -> Iterator[_Span]:
        begin, end, title, op, in_pipeline = event
        if _FETCH.match(title):
            yield begin, end, _KNOWN, self._input
        elif in_pipeline and op:
            yield begin, end, _PIPELINE, self._input
        place = bisect.bisect(self._begins, begin) - 1
        if in_pipeline or not op or place < 0 or begin > (call := self._calls[place]).end:
            return
        if title == updates.UPDATE:
            origin = self._watch.atlas.origin(op)
            is_own = origin and origin.divided  # on this rank's shards
            yield begin, end, _KNOWN, _Work(Kind.DIVIDED if is_own else Kind.UPDATE, call, title)
        elif title in _HAND_OVER and self._watch.input_is_divided:  # it loads its own meanwhile
            yield begin, end, _WAITING, self._input
        elif title.startswith("Matex"):
            yield begin, end, _WAITING, _Work(Kind.WAIT, call)
        elif not _CONTAINERS.search(title):
            is_original = isinstance(call.source, tf.Graph) and not op.startswith(unseen.PREFIX)
            is_ours = call.arithmetic and not is_original
            origin = self._watch.atlas.origin(op) if is_ours else places.Origin(op, False)
            level, name = (_KNOWN, origin.name) if origin else (_VAGUE, op)
            kind = origin and (Kind.DIVIDED if origin.divided and call.divided else Kind.WHOLE)
            if kind and _PRODUCTS.search(title):
                self._products[call.source, kind] += end - begin
            started = min(begin + _OP_SECONDS, end)
            yield begin, started, level, _Work(Kind.OVERHEAD, call, name)
            yield started, end, level, _Work(kind or None, call, name)


def _sweep(
    spans: list[_Span], first: float, last: float
) -> Iterator[tuple[float, float, list[_Work]]]:
    """Each stretch in which nothing begins or ends, with the work that shares it."""
    changes = [
        (min(max(at, first), last), step, level, work)
        for begin, end, level, work in spans
        if begin < end
        for at, step in ((begin, 1), (end, -1))
    ]
    changes.sort(key=lambda change: change[0])
    running: list[list[_Work]] = [[] for _ in range(_PIPELINE + 1)]
    now = first
    for at, step, level, work in [*changes, (last, 1, _CALL, _PYTHON)]:
        if at > now:
            works = next(filter(None, running[:_PIPELINE]), [_PYTHON])
            if works is running[_CALL] and at - now < _GAP_SECONDS:
                works = [works[0]._replace(kind=Kind.OVERHEAD)]
            yield now, at, works + running[_PIPELINE][:1]
            now = at
        (running[level].append if step > 0 else running[level].remove)(work)


def take(
    is_enough: Callable[[list[float]], bool],
    limit: float,
    begin: Callable[[], object] = list,
    choose: Callable[[list[float]], list[float]] = list,
    longest: float = float("inf"),
) -> steps.Watcher[Profile]:
    """Profile the next steady steps, or those that `choose` keeps. A recording that has lasted
    `limit` seconds, or has a step above `longest`, is dropped, and the next is allowed double."""
    watch, recordings = steps.current(), list[Recording]()

    def restart() -> None:
        while recordings:
            recordings.pop().end()
        recordings.append(Recording(limit))
        watch.calls, watch.noting_until = [], time.monotonic() + limit
        begin()

    try:
        while True:
            moments = yield from steps.window(is_enough, restart)
            recordings[0].end()
            if recordings[0].is_whole and steps.longest(moments) <= longest:
                return Profile(choose(moments), recordings[0], watch)
            limit, longest = 2 * limit, 2 * longest
    finally:
        watch.calls, watch.noting_until = [], 0
        for recording in recordings:
            recording.end()

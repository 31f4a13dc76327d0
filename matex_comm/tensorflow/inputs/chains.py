"""Finds the runs of maps that can be computed elsewhere, and ahead of their time."""

import collections
import functools
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from matex_comm.tensorflow.inputs import cycles, definitions, lineage, programs, splits
from matex_comm.tensorflow.inputs.crews import Crew
from matex_comm.tensorflow.inputs.lineage import Stage, Variant
from matex_comm.tensorflow.inputs.splits import Part, Split

T = TypeVar("T")
MAPS = ("map", "parallel_map")
# Stateful ops whose results do not depend on when they run.
_TIMELESS = re.compile("Dataset|^Dummy|^LookupTable(Find|Size)")
_CUTTING = ("take", "take_while", "zip", "directed_interleave")


@dataclass(frozen=True)
class Reader:
    """What the stages after a map do with it."""

    passes: collections.Counter[Stage | None]  # how often each stage is in the pipeline
    is_saved: bool  # the iterator may go into a checkpoint
    stops_at_errors: bool
    repeats: bool = False
    restarts: bool = False  # it leaves a pass unfinished, and begins another

    @classmethod
    def of(cls, variant: Variant, is_saved: bool, stops_at_errors: bool) -> "Reader":
        return cls(collections.Counter(lineage.stages(variant)), is_saved, stops_at_errors)

    def shares_draws(self, stage: Stage) -> bool:
        """Whether reading one pass ahead would take the random numbers of another."""
        return self.restarts or self.passes[stage] > 1

    def through(self, stage: Stage) -> "Reader":
        return replace(
            self,
            stops_at_errors=self.stops_at_errors and stage.kind != "ignore_errors",
            repeats=self.repeats or "repeat" in stage.kind,
            restarts=self.restarts or (self.repeats and stage.kind in _CUTTING),
        )


def has_costly_work(variant: Variant) -> bool:
    """That is not divided yet."""
    is_costly = any(stage and splits.is_costly(stage.ops) for stage in lineage.stages(variant))
    return is_costly and not lineage.is_divided(variant)


class Chain(NamedTuple):
    """Maps in a row, as one function."""

    maps: list[Stage]
    split: Split

    @classmethod
    def of(cls, maps: list[Stage], has_head: bool, of_batches: int = 0) -> "Chain":
        kept, key = maps[-1].kept, (has_head, *maps[:-1])
        if key not in kept:
            kept[key] = Split(maps, has_head, of_batches)
        return cls(maps, kept[key])

    @property
    def source(self) -> Variant:
        return self.maps[0].source

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What is made for one iterator serves all later ones."""
        if key not in self.split.kept:
            self.split.kept[key] = make()
        return self.split.kept[key]

    def crew(self, returns: bool) -> Crew | None:
        outputs = self.split.made if returns else self.split.outputs
        make = functools.partial(programs.crew_for, self.split, outputs, self.source, returns)
        return self.once(("crew", returns), make)


def ending_at(stage: Stage, reader: Reader) -> Chain | None:
    """The maps from the first costly one to this stage, if they can be divided."""
    # Which rows draw after an error, or after an unfinished pass, is known only in their turn.
    has_head = reader.stops_at_errors and not reader.shares_draws(stage)
    maps: list[Stage] = []
    earlier = _as_map(stage, reader)
    while earlier and (not maps or _can_join(earlier, maps[0], reader, has_head)):
        maps.insert(0, earlier)
        earlier = _as_map(lineage.stage_of(earlier.source), reader)
    while maps and not splits.is_costly(maps[0].ops):
        del maps[0]
    chain = Chain.of(maps, has_head) if maps else None
    return chain if chain and chain.split.is_costly and _can_read_ahead(chain, reader) else None


def _as_map(stage: Stage | None, reader: Reader) -> Stage | None:
    if not stage:
        return None
    if stage.makes_datasets and reader.stops_at_errors and splits.is_costly(stage.ops):
        return cycles.hoisted(stage)
    return stage if stage.kind in MAPS else None


def _can_join(first: Stage, second: Stage, reader: Reader, has_head: bool) -> bool:
    """Alone, the second map does nothing for a row that has failed, and so draws nothing."""
    if reader.passes[first] > max(reader.passes[second], 1):  # something else reads it too
        return False
    is_pure = not any(map(splits.has_state, second.ops.values()))
    has_tail = Chain.of([first], has_head).split.nodes(Part.TAIL)
    return (is_pure or reader.stops_at_errors) and not (has_tail or reader.is_saved)


def _can_read_ahead(chain: Chain, reader: Reader) -> bool:
    before = list(lineage.stages(chain.source))
    nodes = [(stage, node) for stage in before if stage for node in stage.ops.values()]
    states = [n for _, n in nodes if splits.has_state(n) and not definitions.is_draw(n)]
    if None in before or not all(_TIMELESS.search(node.op) for node in states):
        return bool(programs.undivided("Python or a variable comes before the costly map"))
    if any(reader.shares_draws(stage) for stage, node in nodes if definitions.is_draw(node)):
        return bool(programs.undivided("several passes share the draws before the costly map"))
    return True

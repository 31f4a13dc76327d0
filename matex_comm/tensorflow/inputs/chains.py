"""Finds the runs of maps that can be computed elsewhere, and ahead of their time."""

import collections
import re
from dataclasses import dataclass, replace

from matex_comm.tensorflow.inputs import cycles, definitions, lineage, programs, splits
from matex_comm.tensorflow.inputs.crews import Crew
from matex_comm.tensorflow.inputs.lineage import Stage, Variant
from matex_comm.tensorflow.inputs.splits import Part, Split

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

    def through(self, stage: Stage) -> "Reader":
        return replace(
            self,
            stops_at_errors=self.stops_at_errors and stage.kind != "ignore_errors",
            repeats=self.repeats or "repeat" in stage.kind,
            restarts=self.restarts or (self.repeats and stage.kind in _CUTTING),
        )


def has_costly_work(variant: Variant) -> bool:
    return any(stage and splits.is_costly(stage.ops) for stage in lineage.stages(variant))


def ending_at(stage: Stage, reader: Reader) -> list[Stage]:
    """The maps from the first costly one to this stage, if they can run as one function."""
    maps: list[Stage] = []
    earlier: Stage | None = stage
    while earlier and not earlier.is_divided:
        if earlier.makes_datasets and reader.stops_at_errors and splits.is_costly(earlier.ops):
            if not (earlier := cycles.hoisted(earlier)):
                break
        if earlier.kind not in MAPS:
            break
        if maps and (reader.is_saved or not _can_join(earlier, maps[0], reader)):
            break
        maps.insert(0, earlier)
        earlier = lineage.stage_of(earlier.source)
    while maps and not splits.is_costly(maps[0].ops):
        del maps[0]
    return maps if maps and split_of(maps).is_costly and _can_run_ahead(maps, reader) else []


def _can_join(first: Stage, second: Stage, reader: Reader) -> bool:
    """Alone, the second map does nothing for a row that has failed, and so draws nothing."""
    is_pure = not any(map(splits.has_state, second.ops.values()))
    return (is_pure or reader.stops_at_errors) and not split_of([first]).nodes(Part.TAIL)


def _can_run_ahead(maps: list[Stage], reader: Reader) -> bool:
    before = list(lineage.stages(maps[0].source))
    nodes = [(stage, node) for stage in before if stage for node in stage.ops.values()]
    states = [n for _, n in nodes if splits.has_state(n) and not definitions.is_draw(n)]
    if None in before or not all(_TIMELESS.search(node.op) for node in states):
        return bool(programs.undivided("Python or a variable comes before the costly map"))
    drawing = [stage for stage, node in nodes if definitions.is_draw(node)]
    drawing += maps if split_of(maps).draws else []
    if any(reader.restarts or reader.passes[stage] > 1 for stage in drawing):
        return bool(programs.undivided("several passes over a map share its random numbers"))
    return True


def split_of(maps: list[Stage], of_batches: int = 0) -> Split:
    kept, key = maps[-1].kept, ("split", *maps[:-1])
    if key not in kept:
        kept[key] = Split(maps, of_batches)
    return kept[key]


def crew_of(maps: list[Stage], returns: bool) -> Crew | None:
    kept, key, split = maps[-1].kept, ("crew", returns, *maps[:-1]), split_of(maps)
    if key not in kept:
        outputs = split.made if returns else split.outputs
        kept[key] = programs.crew_for(split, outputs, maps[0].source, returns)
    return kept[key]

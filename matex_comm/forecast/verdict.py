"""Judges a running job by the costs of its steps, and words the notice."""

from collections.abc import Sequence

from matex_comm.forecast.costs import SHARED, Cost, Kind, Place, milliseconds, totals
from matex_comm.runtime.world import World

POOR = 1 / 3  # of a rank's worth: a run is poor if each rank after the first adds less
_SECOND_CAUSE = 0.15  # the least share of a step that is worth a second line
_LARGER = "Use a larger batch, or fewer ranks"
_CAUSES = {
    Kind.WHOLE: "ops run whole, undivided, above all {label} at {line}. Write that with "
    "TensorFlow ops that treat each row by itself, or move it out of the step.",
    Kind.FEW_ROWS: "ranks repeat each other's work in the step at {line}, whose batch is likely to "
    "have fewer rows than there are ranks, and samples that are too small to cut, or of a kind "
    f"that we cannot cut. {_LARGER}.",
    Kind.INPUT: "rank 0 loads all the input of {line}. If that is Python which may run in other "
    "processes, give a PyDataset `use_multiprocessing=True` and `workers=2` or more, or give "
    "`tf.numpy_function` `stateful=False`. Otherwise prepare the data once, or add `.cache()`. "
    "MATEX_LOG=info says what stops the division of a `map`.",
    Kind.EAGER: "TensorFlow runs op by op, above all at {line}. Put the step in a function under "
    "`@tf.function`, and leave out `run_eagerly`.",
    Kind.PREDICT: "Keras prepares each call of `predict` or `evaluate` anew, at {line}. Call "
    "`predict_on_batch` or `test_on_batch` there.",
    Kind.PYTHON: "the script's own Python runs, above all at {line}. Do that less often or "
    "before training, or use the ranks for separate runs, with MATEX_ENABLE=0.",
    Kind.OVERHEAD: f"the work at {{line}} is too small to be worth dividing. {_LARGER}.",
    Kind.UPDATE: "every host updates all the weights that cannot stay in shards, at {line}. Use a "
    "larger batch, or more ranks on fewer hosts.",
    Kind.WAIT: f"the ranks wait for each other in the step at {{line}}. {_LARGER}, each with a "
    "core of its own.",
    Kind.SLOW_RANK: "the others wait for {label}, which is slower in the step at {line}. Give "
    "all ranks the same kind and number of cores, with nothing else running on them.",
}
_LINK = (
    "the ranks wait for the link between hosts, in the step at {line}. Use more ranks on fewer "
    "hosts, or a larger batch, or halve the gradients' bytes with MATEX_COMPRESSION=bf16, which "
    "rounds them."
)


def with_waits(costs: Sequence[Cost], waits: Sequence[float], job: World, line: str) -> list[Cost]:
    """The quickest rank's step, from rank 0's costs and the share of its time that each waits.

    What even the slowest rank waits is the collectives' own time. The rest is that rank's doing.
    """
    step = sum(cost.seconds for cost in costs)
    work = [cost for cost in costs if cost.kind is not Kind.WAIT]
    if job.served:  # workers also wait out rank 0's undivided work, which has causes of its own
        undivided = sum(cost.seconds for cost in work if cost.kind not in SHARED) / step
        waits = [max(wait - undivided, min(wait, waits[0])) for wait in waits]
    scale = step * (1 - max(waits)) / (sum(cost.seconds for cost in work) or 1)
    slowest = job.name(waits.index(min(waits)))
    return [
        *(cost._replace(seconds=cost.seconds * scale) for cost in work),
        Cost(Kind.WAIT, Place("", line), step * min(waits)),
        Cost(Kind.SLOW_RANK, Place(slowest, line), step * (max(waits) - min(waits))),
    ]


def gain(costs: Sequence[Cost], job: World) -> float:
    """Over one rank by itself, which would do all ranks' parts and wait for none."""
    parts = {Kind.DIVIDED: job.size, Kind.LOADING: job.size, Kind.UPDATE: job.sharers}
    parts |= {Kind.WAIT: 0, Kind.SLOW_RANK: 0}
    alone = sum(cost.seconds * parts.get(cost.kind, 1) for cost in costs)
    return alone / sum(cost.seconds for cost in costs)


def is_poor(costs: Sequence[Cost], job: World) -> bool:
    return gain(costs, job) - 1 < POOR * (job.size - 1)


def notice(costs: Sequence[Cost], job: World, step: float, splits: str = "") -> str:
    """The gain, how the step is divided, and the one or two causes that cost most."""
    causes, everything = dict(_CAUSES), sum(cost.seconds for cost in costs)
    if job.sharers == job.size:
        del causes[Kind.UPDATE]
    else:
        causes[Kind.WAIT] = _LINK
    lines = [
        f"At the pace of its first steps ({milliseconds(step)} ms each), this run is about "
        f"{gain(costs, job):.1f} times as fast on {job.size} ranks as on one."
        + f" They divide a step as {splits}."
        * bool(splits)
    ]
    kinds = totals((cost for cost in costs if cost.kind in causes), lambda cost: cost.kind)
    for order, (kind, seconds) in enumerate(list(kinds.items())[:2]):
        if not order or seconds >= _SECOND_CAUSE * everything:
            [place, *_] = totals((c for c in costs if c.kind is kind), lambda cost: cost.place)
            cause = causes[kind].format(**place._asdict())
            lines.append(f"  For {seconds / everything:.0%} of a step, {cause}")
    return "\n".join(lines)

"""Microbenchmarks of the core.

    MATEX_MODE=per-rank mpirun -n 2 matex run -m pytest perf/test_micro.py

Every rank runs the same fixed number of rounds, and rank 0's times are reported. `matex bench`
times the same contenders in turns.
"""

import pytest

from matex_comm import scheduler
from matex_comm.cli import bench
from matex_comm.runtime import world

needs_ranks = pytest.mark.skipif(
    world.current().size == 1 or world.current().served,
    reason="run it under mpirun, with MATEX_MODE=per-rank",
)


def time_one(benchmark, group, function, rounds):
    benchmark.group = group
    benchmark.pedantic(function, rounds=rounds, warmup_rounds=2)


@needs_ranks
@pytest.mark.parametrize("contender", ["MPI", "ours", "ours, copied out"])
@pytest.mark.parametrize("size", [4, 1 << 10, 1 << 16, 1 << 20, 1 << 26, 1 << 28])
def test_allreduce(benchmark, size, contender):
    time_one(benchmark, f"{size} B", bench.one_tensor(size)[contender], 200 if size < 1e7 else 7)


@needs_ranks
@pytest.mark.parametrize("contender", ["MPI, one each", "ours, one each", "ours, fused"])
def test_500_small_tensors(benchmark, contender):
    time_one(benchmark, "500 tensors", bench.many_tensors()[contender], 50)


@needs_ranks
@pytest.mark.parametrize("contender", ["memcpy twice", "pack, sum, unpack"])
def test_packing(benchmark, contender):
    time_one(benchmark, "packing", bench.packing(64 << 20)[contender], 9)


def test_planning(benchmark):
    gradients = [scheduler.Gradient(key, "float32", 100_000) for key in range(1000)]
    assert len(benchmark(scheduler.plan, gradients, 4 << 20, 4096)) == 25

"""The planner's choice of a mesh, and the sharing of rows, with no MPI."""

import pytest
import tensorflow as tf

from matex_comm.tensorflow import private
from matex_comm.tensorflow.graphs import lowering, reading
from matex_comm.tensorflow.graphs.ir import Builder, Graph
from matex_comm.tensorflow.partition.analysis import Analysis
from matex_comm.tensorflow.partition.containers import Containers
from matex_comm.tensorflow.partition.dims import Scope
from matex_comm.tensorflow.partition.emission.shares import Share
from matex_comm.tensorflow.partition.placements import MeshAxis, Span
from matex_comm.tensorflow.partition.planning import meshes
from matex_comm.tensorflow.partition.planning.costs import Prices


def plan(shape, hosts, rank=0, rows=None):
    kernel = tf.Variable(tf.zeros([3, 3, 64, 64]))

    @tf.function(input_signature=[tf.TensorSpec([*shape, 64])], autograph=False)
    def run(x):
        for _ in range(3):
            x = tf.tanh(tf.nn.conv2d(x, kernel, 1, "SAME"))
        return tf.reduce_sum(x)

    function = private.atomic(run.get_concrete_function())
    graph = reading.read_function(function, reading.Library([function]))
    lowering.lower(graph)
    prices = Prices(byte_cost=20 * (len(set(hosts)) > 1), rows=rows)
    analysis = Analysis(graph, Containers(graph), set())
    division = meshes.choose(analysis, meshes.Places(rank, hosts), prices)
    return division, meshes.doubt(division, prices)


@pytest.mark.parametrize(
    ("shape", "ranks", "text"),
    [
        ((32, 128, 128), 8, "8: the batch"),
        ((1, 128, 128), 7, "7: each sample"),
        ((2, 36, 36), 8, "2 x 4: the batch and each sample"),
        ((1, 128, 128), 256, "16 x 16: each sample"),
        ((2, 2, 2), 4, "4: the batch"),
    ],
)
def test_the_mesh_follows_the_batch_and_the_sample(shape, ranks, text):
    assert plan(shape, [0] * ranks)[0].describe() == text


def test_ranks_that_exchange_halos_share_a_host():
    hosts = [0, 1] * 4
    groups = [plan((2, 36, 36), hosts, rank)[0].mesh[-1].group for rank in (0, 1, 6, 7)]
    assert groups == [0, 1, 0, 1]


def test_an_open_batch_is_planned_again_only_if_it_proves_small():
    division, doubt = plan((None, 128, 128), [0] * 4)
    assert division.describe() == "4: the batch"
    assert [doubt.matters(rows) for rows in (1, 2, 5, 4, 64)] == [True, True, True, False, False]
    assert plan((None, 128, 128), [0] * 4, rows=1)[0].describe() == "4: each sample"


def test_a_sample_that_may_not_fit_is_cut_before_its_batch_is_known():
    division, doubt = plan((None, 1024, 1024), [0] * 4)
    assert division.describe() == "4: each sample" and doubt.matters(4)


@pytest.mark.parametrize(
    ("total", "cores", "rows"),
    [
        (10, (), [(0, 3, 1), (3, 3, 1), (6, 2, 1), (8, 2, 1)]),
        (2, (), [(0, 1, 1), (0, 1, 0), (1, 1, 1), (1, 1, 0)]),
        (84, (1, 1, 2, 4), [(0, 11, 1), (11, 11, 1), (22, 21, 1), (43, 41, 1)]),
    ],
)
def test_each_rank_s_start_its_rows_and_whether_it_counts(total, cores, rows):
    axes = [MeshAxis(4, place, cores=cores) for place in range(4)]
    shares = [Share(Span(total, Scope()), axis, Builder(Graph()), total, 1) for axis in axes]
    assert [tuple(s.numbers[n] for n in ("start", "mine", "counts")) for s in shares] == rows

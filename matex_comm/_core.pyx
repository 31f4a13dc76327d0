# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""The collectives, their buffers and the kernels of our ops. Nothing on a step's path takes the GIL.

The ranks of a host work in shared memory, and only what must cross the network goes through MPI.
"""

import os

include "core/job.pxi"
include "core/waiting.pxi"
include "core/arithmetic.pxi"
include "core/boxes.pxi"
include "core/mpi.pxi"
include "core/memory.pxi"

include "core/collectives/lockstep.pxi"
include "core/collectives/sum.pxi"
include "core/collectives/gather.pxi"
include "core/collectives/broadcast.pxi"
include "core/collectives/move.pxi"

include "core/buckets/engine.pxi"
include "core/buckets/allreduce.pxi"
include "core/buckets/sharded.pxi"
include "core/buckets/arrays.pxi"
include "core/collectives/orders.pxi"

include "core/kernels/tensorflow_api.pxi"
include "core/computing/strips.pxi"
include "core/computing/formulas.pxi"
include "core/computing/products.pxi"
include "core/computing/convolutions.pxi"
include "core/computing/softmax.pxi"
include "core/kernels/ops.pxi"
include "core/kernels/buckets.pxi"
include "core/kernels/dealing.pxi"
include "core/kernels/pool.pxi"
include "core/kernels/updates.pxi"

include "core/in_place.pxi"
include "core/nccl.pxi"
include "core/gpu_move.pxi"
include "core/gpu.pxi"
include "core/gpu_op.pxi"
include "core/xla.pxi"


def connect(MPI, everyone, carriers, dict layout, list ranks):
    """Start the core. `layout` has the fields of `Job`, and `ranks` those of each rank's `Place`.
    `carriers` joins the ranks that have the same local rank, in the order of their hosts."""
    open_job(layout, ranks)
    bind_mpi(MPI)
    watch.bells = <Bells*>open_region(BELLS_REGION, sizeof(Bells))
    open_lockstep(Channel(everyone.Dup().handle, carriers.Dup().handle))
    open_engine(Channel(everyone.Dup().handle, carriers.Dup().handle))
    guard_forks()

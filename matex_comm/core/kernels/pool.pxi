# Blocks of shared memory, each for one tensor that the ranks of a host write together.
#
# A block is lent to TensorFlow, which never writes to memory that it does not own, and is used
# again only when no rank has a tensor in it. Before a fork, all that is on loan becomes this
# process's own copy, so that the child keeps the values that it was born with.

from posix.unistd cimport getpid

cdef extern from "<fcntl.h>" nogil:
    enum: FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE
    int fallocate(int, int, int64_t, int64_t)

cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void (*)() noexcept nogil, void (*)() noexcept nogil, void (*)() noexcept nogil)

cdef enum:
    IDLE_UPDATES = 1024  # after which a free block's memory goes back to the system

cdef struct Ledger:  # in shared memory
    int64_t[MAX_BLOCKS] loans  # over all ranks of the host
    int64_t[MAX_BLOCKS] chosen  # by the host's first rank, for each output of an update; or -1

cdef struct Block:
    Buffer buffer
    int64_t last_used
    int64_t loans  # in this process

cdef struct Pool:
    pthread_mutex_t lock  # held while blocks are being written, and over a fork
    Ledger* ledger
    Block[MAX_BLOCKS] blocks
    int64_t size, updates
    int process

cdef Pool pool


cdef void unmap_block(int64_t index) noexcept nogil:
    cdef Buffer* buffer = &pool.blocks[index].buffer
    if buffer.data != NULL:
        munmap(buffer.data, buffer.capacity)
    memset(buffer, 0, sizeof(Buffer))


cdef void return_block(int64_t index) noexcept nogil:
    """Give the system the memory of a block that no rank has a tensor in."""
    cdef int64_t size = pool.blocks[index].buffer.capacity
    if size:
        fallocate(
            job.arena, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
            (POOL_REGION + 1 + index) << REGION_BITS, size,
        )
    unmap_block(index)


cdef int64_t choose_block(int64_t size) noexcept nogil:
    """A free one of this size, or else an empty one; -1 when there can be no more."""
    cdef int64_t i, empty = pool.size
    cdef Block* block
    for i in range(pool.size):
        block = &pool.blocks[i]
        if block.last_used == pool.updates:
            continue
        if block.buffer.capacity == size:
            empty = i
            break
        if block.buffer.capacity == 0:
            empty = min(empty, i)
    if empty == MAX_BLOCKS:
        return -1
    pool.blocks[empty].last_used, pool.size = pool.updates, max(pool.size, empty + 1)
    return empty


cdef void choose_blocks(int64_t* sizes, int count) noexcept nogil:
    cdef int64_t i
    for i in range(pool.size):
        if load_acquire(&pool.ledger.loans[i]):
            pool.blocks[i].last_used = pool.updates
        elif pool.updates - pool.blocks[i].last_used > IDLE_UPDATES:
            return_block(i)
    for i in range(count):
        pool.ledger.chosen[i] = choose_block(round_up(sizes[i], PAGE))
        if pool.ledger.chosen[i] < 0:
            pool.ledger.chosen[0] = -1
            return


cdef bint take_blocks(uint64_t signature, int64_t* sizes, int count) noexcept nogil:
    """Whether there is a block for each output, the same on all ranks of the host. If so,
    `finish_blocks` must follow."""
    cdef int64_t i, index, size = sizeof(Ledger)
    cdef Buffer* buffer
    if job.local_size == 1 or count > MAX_BLOCKS:
        return False
    if pool.ledger == NULL:
        pool.ledger = <Ledger*>map_region(POOL_REGION, size)
        if pool.ledger == NULL:
            halt(NO_MEMORY, size)
    pool.updates += 1
    if job.local_rank == 0:
        choose_blocks(sizes, count)
    if not host_barrier(signature):
        return False
    if pool.ledger.chosen[0] < 0:
        host_barrier(signature)  # so that all have read this choice before the next is made
        return False
    pthread_mutex_lock(&pool.lock)
    for i in range(count):
        index, size = pool.ledger.chosen[i], round_up(sizes[i], PAGE)
        buffer, pool.size = &pool.blocks[index].buffer, max(pool.size, index + 1)
        if buffer.capacity != size or buffer.is_detached:
            unmap_block(index)
            buffer.data, buffer.capacity = map_region(POOL_REGION + 1 + index, size), size
            if buffer.data == NULL:
                halt(NO_MEMORY, size)
            counters.allocations += 1
    return True


cdef void end_block_loan(void* data, size_t size, void* block) noexcept nogil:
    if getpid() == pool.process:  # and not a fork of it, whose tensors were never counted
        atomic_add(&(<Block*>block).loans, -1)
        atomic_add(&pool.ledger.loans[<Block*>block - pool.blocks], -1)


cdef char* lend_block(void* context, int output, Tensor* like) noexcept nogil:
    cdef int64_t index = pool.ledger.chosen[output]
    cdef Block* block = &pool.blocks[index]
    atomic_add(&block.loans, 1)
    atomic_add(&pool.ledger.loans[index], 1)
    cdef void* loan = tf.NewTensor(
        like.dtype, like.dims, like.rank, block.buffer.data, bytes_from(like, 0), end_block_loan, block
    )
    tf.SetOutput(context, output, loan, status())
    tf.DeleteTensor(loan)
    return block.buffer.data


cdef void finish_blocks(uint64_t signature) noexcept nogil:
    host_barrier(signature)
    pthread_mutex_unlock(&pool.lock)


def trim_pool():
    """Give the system back all blocks that are not on loan. No step may be running."""
    cdef int64_t i
    for i in range(pool.size):
        if not load_acquire(&pool.ledger.loans[i]):
            return_block(i)


cdef void before_fork() noexcept nogil:
    cdef int64_t i
    if getpid() != pool.process:
        return
    pthread_mutex_lock(&pool.lock)
    pthread_mutex_lock(&engine.lock)
    for i in range(pool.size):
        if load_acquire(&pool.blocks[i].loans):
            detach(&pool.blocks[i].buffer)
    for i in range(MAX_SLOTS):
        if load_acquire(&engine.slots[i].loans):
            detach(&engine.slots[i].buffers[0])


cdef void after_fork() noexcept nogil:
    if getpid() == pool.process:
        pthread_mutex_unlock(&engine.lock)
        pthread_mutex_unlock(&pool.lock)


cdef void guard_forks() noexcept nogil:
    pthread_mutex_init(&pool.lock, NULL)
    pool.process = getpid()
    pthread_atfork(before_fork, after_fork, NULL)

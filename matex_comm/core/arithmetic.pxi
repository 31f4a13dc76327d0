# The loops over elements, written so that the compiler vectorizes them.

cdef enum:  # TensorFlow's numbers for the types
    FLOAT32 = 1
    FLOAT64 = 2
    INT32 = 3
    UINT8 = 4
    INT16 = 5
    INT8 = 6
    COMPLEX64 = 8
    INT64 = 9
    BFLOAT16 = 14
    UINT16 = 17
    COMPLEX128 = 18
    FLOAT16 = 19
    UINT32 = 22
    UINT64 = 23

TYPES = {
    "float16": FLOAT16, "bfloat16": BFLOAT16, "float32": FLOAT32, "float64": FLOAT64,
    "complex64": COMPLEX64, "complex128": COMPLEX128,
    "int8": INT8, "int16": INT16, "int32": INT32, "int64": INT64,
    "uint8": UINT8, "uint16": UINT16, "uint32": UINT32, "uint64": UINT64,
}

ctypedef fused real:
    float
    double

ctypedef fused natural:
    uint8_t
    uint16_t
    uint32_t
    uint64_t

cdef union Bits:
    uint32_t word
    float value


cdef int scalar_of(int dtype) noexcept nogil:
    """The type whose sum has the same bits: complex numbers are pairs, and integers wrap."""
    if dtype == COMPLEX64:
        return FLOAT32
    if dtype == COMPLEX128:
        return FLOAT64
    if dtype == INT8:
        return UINT8
    if dtype == INT16:
        return UINT16
    if dtype == INT32:
        return UINT32
    return UINT64 if dtype == INT64 else dtype


cdef inline int sum_type_of(int scalar) noexcept nogil:
    """16-bit floats are summed in float32, and rounded once."""
    return FLOAT32 if scalar == FLOAT16 or scalar == BFLOAT16 else scalar


cdef int width_of(int scalar) noexcept nogil:
    if scalar == FLOAT64 or scalar == UINT64:
        return 8
    if scalar == FLOAT32 or scalar == UINT32:
        return 4
    return 1 if scalar == UINT8 else 2


cdef inline float widen(uint16_t half, bint brain) noexcept nogil:
    cdef Bits bits
    if brain:
        bits.word = <uint32_t>half << 16
        return bits.value
    bits.word = <uint32_t>(half & 0x7FFF) << 13
    bits.value *= <float>5.192296858534828e33  # 2**112 moves the exponent's bias from 15 to 127
    if half & 0x7C00 == 0x7C00:
        bits.word |= 0x7F800000U
    bits.word |= <uint32_t>(half & 0x8000) << 16
    return bits.value


cdef inline uint16_t narrow(float value, bint brain) noexcept nogil:
    """Round to nearest, ties to even."""
    cdef Bits bits
    bits.value = value
    cdef uint32_t sign = (bits.word >> 16) & 0x8000, size = bits.word & 0x7FFFFFFFU
    if size > 0x7F800000U:
        return 0x7FFF  # not a number, in both formats
    if brain:
        return sign | ((size + 0x7FFF + ((size >> 16) & 1)) >> 16)
    if size >= 0x47800000U:
        return sign | 0x7C00
    if size < 0x38800000U:  # subnormal: adding 0.5 leaves the rounded result in the last bits
        bits.word = size
        bits.value += <float>0.5
        return sign | (bits.word - 0x3F000000U)
    return sign | ((size - 0x38000000U + 0xFFF + ((size >> 13) & 1)) >> 13)


cdef void fold_reals(real* out, const real* x, int64_t n, real scale, bint add) noexcept nogil:
    cdef int64_t i
    if add:
        for i in range(n):
            out[i] += x[i] * scale
    else:
        for i in range(n):
            out[i] = x[i] * scale


cdef void fold_naturals(natural* out, const natural* x, int64_t n, bint add) noexcept nogil:
    cdef int64_t i
    if add:
        for i in range(n):
            out[i] += x[i]
    else:
        memcpy(out, x, n * sizeof(natural))


cdef void fold(void* out, const void* x, int64_t n, int scalar, double scale, bint add) noexcept nogil:
    """Set `out` to `scale * x`, or add that to it. `out` is of `sum_type_of(scalar)`. With a
    scale of 0, x is not read."""
    cdef int64_t i
    cdef float* wide = <float*>out
    cdef bint brain = scalar == BFLOAT16
    if scale == 0:
        memset(out, 0, 0 if add else n * width_of(sum_type_of(scalar)))
    elif scalar == FLOAT32:
        fold_reals[float](wide, <const float*>x, n, <float>scale, add)
    elif scalar == FLOAT64:
        fold_reals[double](<double*>out, <const double*>x, n, scale, add)
    elif scalar == UINT8:
        fold_naturals[uint8_t](<uint8_t*>out, <const uint8_t*>x, n, add)
    elif scalar == UINT16:
        fold_naturals[uint16_t](<uint16_t*>out, <const uint16_t*>x, n, add)
    elif scalar == UINT32:
        fold_naturals[uint32_t](<uint32_t*>out, <const uint32_t*>x, n, add)
    elif scalar == UINT64:
        fold_naturals[uint64_t](<uint64_t*>out, <const uint64_t*>x, n, add)
    elif add:
        for i in range(n):
            wide[i] += widen((<const uint16_t*>x)[i], brain) * <float>scale
    else:
        for i in range(n):
            wide[i] = widen((<const uint16_t*>x)[i], brain) * <float>scale


cdef void unfold(void* out, const void* total, int64_t n, int scalar) noexcept nogil:
    """Copy sums out as `scalar`."""
    cdef int64_t i
    cdef bint brain = scalar == BFLOAT16
    if sum_type_of(scalar) != scalar:
        for i in range(n):
            (<uint16_t*>out)[i] = narrow((<const float*>total)[i], brain)
    elif n:
        memcpy(out, total, n * width_of(scalar))


cdef uint64_t fingerprint(const char* data, int64_t size) noexcept nogil:
    cdef uint64_t[8] lanes, words
    cdef uint64_t state = size
    cdef int64_t i, line, lines = size // LINE
    memset(lanes, 0, LINE)
    for line in range(lines):
        memcpy(words, data + line * LINE, LINE)
        for i in range(8):
            lanes[i] = mix(lanes[i], words[i])
    for i in range(8):
        state = mix(state, lanes[i])
    for i in range(lines * LINE, size):
        state = mix(state, <uint8_t>data[i])
    return state

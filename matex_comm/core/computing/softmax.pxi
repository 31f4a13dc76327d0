# The softmax of each row, alone or with its cross entropy for one label. Each row is read once from
# memory, where TensorFlow passes over the whole tensor for each stage.

cdef extern from *:
    """
    FOR_EACH_CPU static void subtract_maxima(float* restrict y, const float* x, int64_t rows, int64_t n) {
        for (; rows--; x += n, y += n) {
            float lanes[8], top = x[0];
            int64_t i = 0;
            for (int k = 0; k < 8; k++) lanes[k] = top;
            for (; i + 8 <= n; i += 8)
                _Pragma("GCC unroll 1") for (int k = 0; k < 8; k++) lanes[k] = x[i + k] > lanes[k] ? x[i + k] : lanes[k];
            for (int k = 0; k < 8; k++) top = lanes[k] > top ? lanes[k] : top;
            for (; i < n; i++) top = x[i] > top ? x[i] : top;
            for (i = 0; i < n; i++) y[i] = x[i] - top;
        }
    }

    /* For x <= 0: 2^k e^r, with |r| <= ln(2) / 2, where Taylor's series needs 8 terms. */
    FOR_EACH_CPU static void exponentiate(float* x, int64_t n) {
        const float shift = 12582912;  /* adding it rounds to a whole number, in the lowest bits */
        for (int64_t i = 0; i < n; i++) {
            union { float value; uint32_t bits; } k = {x[i] * 1.44269504f + shift}, power, y;
            float whole = k.value - shift, r = x[i] - whole * 0.693359375f + whole * 2.12194440e-4f;
            float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
            power.bits = (k.bits + 127) << 23;
            y.value = power.value * (1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * tail))));
            y.bits &= -(uint32_t)!(x[i] < -87.3f);
            x[i] = y.value;
        }
    }

    FOR_EACH_CPU static void scale_floats(float* x, float factor, int64_t n) {
        for (int64_t i = 0; i < n; i++) x[i] *= factor;
    }
    """
    void subtract_maxima(float*, const float*, int64_t, int64_t) noexcept nogil
    void exponentiate(float*, int64_t) noexcept nogil
    void scale_floats(float*, float, int64_t) noexcept nogil
    double log(double) noexcept nogil

cdef enum:
    SOFTMAX_ROWS = 64  # that are taken together, if they are short
    SOFTMAX_FLOATS = 2048


cdef void softmax(float* y, const float* x, int64_t rows, int64_t n, Tensor* labels, float* losses) noexcept nogil:
    """With labels, `y` gets the losses' gradient."""
    cdef int64_t row, first = 0, count = min(max(SOFTMAX_FLOATS // n, <int64_t>1), <int64_t>SOFTMAX_ROWS)
    cdef double total
    while first < rows:
        count = min(count, rows - first)
        subtract_maxima(y + first * n, x + first * n, count, n)
        for row in range(first, first + count * (labels != NULL)):
            losses[row] = -y[row * n + integer_at(labels, row)]
        exponentiate(y + first * n, count * n)
        for row in range(first, first + count):
            total = 0
            accumulate(y + row * n, &total, 1, n, 0, False)
            scale_floats(y + row * n, 1 / total, n)
            if labels != NULL:
                losses[row] += log(total)
                y[row * n + integer_at(labels, row)] -= 1
        first += count


cdef bint check_labels(void* context, Tensor* x, Tensor* labels) noexcept nogil:
    cdef char[128] text
    cdef int64_t row
    if x.rank != 2 or labels.rank != 1 or labels.dims[0] != x.dims[0]:
        return refuse(context, "logits and labels must have the same first dimension")
    for row in range(labels.dims[0]):
        if not 0 <= integer_at(labels, row) < x.dims[1]:
            sprintf(
                text, "Received a label value of %lld which is outside the valid range of [0, %lld).",
                <long long>integer_at(labels, row), <long long>x.dims[1],
            )
            return refuse(context, text)
    return True


cdef void compute_softmax(void* context, Tensor* inputs) noexcept nogil:
    """The inputs and outputs are those of TensorFlow's ops."""
    cdef Tensor* x = inputs + 1
    cdef Tensor* labels = inputs + 2 if tf.NumInputs(context) > 2 else NULL
    cdef Tensor losses = x[0]
    cdef int64_t n = x.dims[x.rank - 1] if x.rank else 1
    if labels != NULL:
        if not check_labels(context, x, labels):
            return
        losses.rank = 1
        losses.data = new_output(context, 0, &losses)
    cdef float* y = <float*>new_output(context, labels != NULL, x)
    if count_of(x):
        softmax(y, <float*>x.data, count_of(x) // n, n, labels, <float*>losses.data)


cdef void softmax_kernel(void* state, void* context) noexcept nogil:
    with_inputs(context, compute_softmax)

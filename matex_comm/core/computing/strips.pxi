# Arithmetic on strips: runs of floats short enough that a formula's values stay in the nearest cache.
# A truth value is 0 or 1.

cdef extern from *:
    """
    #include <math.h>
    #if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
    #define FOR_EACH_CPU __attribute__((target_clones("avx512f", "avx2", "default")))
    #else
    #define FOR_EACH_CPU
    #endif

    FOR_EACH_CPU static void calculate(
        int code, float* restrict y, const float* a, const float* b, const float* c, int n
    ) {
    #define EACH(value) \\
        for (int i = 0; i < n; i++) { float p = a[i], q = b[i], r = c[i]; y[i] = value; } break
        switch (code) {
            case 0: case 21: case 22: EACH(p + q);
            case 1: EACH(p - q);
            case 2: EACH(p * q);
            case 3: EACH(p / q);
            case 4: EACH((p > q) | (p != p) ? p : q);
            case 5: EACH((p < q) | (p != p) ? p : q);
            case 6: EACH(p * p);
            case 7: EACH(sqrtf(p));
            case 8: EACH(1 / sqrtf(p));
            case 9: EACH(-p);
            case 10: EACH(fabsf(p));
            case 11: EACH(p > 0 ? 1 : p < 0 ? -1 : p);
            case 12: EACH((p - q) * (p - q));
            case 13: EACH(p < 0 ? 0 : p);
            case 14: EACH(p * (float)(q > 0));
            case 15: EACH(-0.5f * (q * p) * (p * p));
            case 16: EACH(p > q);
            case 17: EACH(p >= q);
            case 18: EACH(p < q);
            case 19: EACH(p <= q);
            case 20: EACH(p != 0 ? q : r);
        }
    }

    /* Row `r` of a strip lies at `x + r * step`, and is one value repeated unless it `varies`. */
    #define EACH_ROW(statement) \\
        for (int r = 0; r < rows; r++, x += step, strip += width) \\
            if (varies) for (int i = 0; i < width; i++) { int k = i; statement; } \\
            else for (int i = 0; i < width; i++) { int k = 0; statement; }
    #define ROWS int rows, int width, int64_t step, int varies

    FOR_EACH_CPU static void load_floats(float* restrict strip, const float* x, ROWS) {
        EACH_ROW(strip[i] = x[k])
    }

    FOR_EACH_CPU static void load_truths(float* restrict strip, const char* x, ROWS) {
        EACH_ROW(strip[i] = x[k])
    }

    FOR_EACH_CPU static void store_truths(char* restrict y, const float* strip, int n) {
        for (int i = 0; i < n; i++) y[i] = strip[i] != 0;
    }

    typedef double Lanes __attribute__((vector_size(4 * sizeof(double))));

    FOR_EACH_CPU static void accumulate(const float* strip, double* restrict x, ROWS) {
        for (int r = 0; r < rows; r++, x += step, strip += width) {
            int i = 0;
            if (varies) for (; i < width; i++) x[i] += strip[i];
            if (width - i >= 16) {
                Lanes a = {0}, b = {0}, c = {0}, d = {0};
    #define FOUR(at) (Lanes){strip[at], strip[at + 1], strip[at + 2], strip[at + 3]}
                for (; i + 16 <= width; i += 16)
                    a += FOUR(i), b += FOUR(i + 4), c += FOUR(i + 8), d += FOUR(i + 12);
                a = (a + b) + (c + d);
                *x += (a[0] + a[1]) + (a[2] + a[3]);
            }
            for (; i < width; i++) *x += strip[i];
        }
    }

    FOR_EACH_CPU static void add_floats(float* restrict y, const float* x, int64_t n) {
        for (int64_t i = 0; i < n; i++) y[i] += x[i];
    }

    /* Where `x` exceeds `best` it takes its place, and `winner` notes the tap. */
    FOR_EACH_CPU static void challenge(
        float* restrict best, int* restrict winner, const float* x, int tap, int64_t n
    ) {
        for (int64_t i = 0; i < n; i++) {
            int wins = best[i] < x[i];
            winner[i] = wins ? tap : winner[i];
            best[i] = wins ? x[i] : best[i];
        }
    }

    FOR_EACH_CPU static void add_where(
        float* restrict y, const float* x, const int* winner, int tap, int64_t n
    ) {
        for (int64_t i = 0; i < n; i++) { float p = x[i]; y[i] += winner[i] == tap ? p : 0; }
    }

    FOR_EACH_CPU static void add_where_close(
        float* restrict dx, const float* dy, const float* x, const float* y, int64_t n
    ) {
        for (int64_t i = 0; i < n; i++) { float p = dy[i]; dx[i] += fabsf(x[i] - y[i]) < 1e-5f ? p : 0; }
    }
    """
    void prefetch "__builtin_prefetch" (const void*) noexcept nogil
    void add_where_close(float*, const float*, const float*, const float*, int64_t) noexcept nogil
    void calculate(int, float*, const float*, const float*, const float*, int) noexcept nogil
    void load_floats(float*, const float*, int, int, int64_t, int) noexcept nogil
    void load_truths(float*, const char*, int, int, int64_t, int) noexcept nogil
    void store_truths(char*, const float*, int) noexcept nogil
    void accumulate(const float*, double*, int, int, int64_t, int) noexcept nogil
    void add_floats(float*, const float*, int64_t) noexcept nogil
    void challenge(float*, int*, const float*, int, int64_t) noexcept nogil
    void add_where(float*, const float*, const int*, int, int64_t) noexcept nogil

cdef enum Code:
    ADD_N = 21
    BIAS_ADD
    LOAD
    STORE
    IDENTITY
    TOTAL
    MEAN
    RESHAPE
    BROADCAST_TO
    TILE

cdef enum:
    MAX_STEPS = 128

# The steps of a formula, by code. Each that has a capital is TensorFlow's op of that name.
FORMULA_STEPS = """
    AddV2 Sub Mul RealDiv Maximum Minimum Square Sqrt Rsqrt Neg Abs Sign SquaredDifference Relu
    ReluGrad RsqrtGrad Greater GreaterEqual Less LessEqual SelectV2 AddN BiasAdd
    load store Identity Sum Mean Reshape BroadcastTo Tile
""".split()
LONGEST_FORMULA = MAX_STEPS

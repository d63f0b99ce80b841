/* Products with affine-quantized weights on a CPU, straight from the packed words.
 *
 * Eight codes fill `bits` bytes, so one shift and one mask unpack a whole vector of them. */
#ifndef WITHOUT_PYTHON
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#endif
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
#define FOR_EACH_CPU __attribute__((target_clones("arch=x86-64-v3", "default")))
#else
#define FOR_EACH_CPU
#endif
#define INLINE static inline __attribute__((always_inline))
#define LEAST(a, b) ((a) < (b) ? (a) : (b))

typedef float floats __attribute__((vector_size(32), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(32)));

typedef struct {
    const uint8_t *packed;
    const float *scales, *biases;
    ptrdiff_t rows, groups_in_row;
    int group_size;
} Matrix;

INLINE void unpack(const uint8_t *packed, int bits, float scale, float bias, floats *weights) {
    int32_t low = 0, high;
    memcpy(&low, packed, bits < 4 ? bits : 4);
    /* Past four bits the last four codes come from a second word, which ends where they end. */
    if (bits > 4) memcpy(&high, packed + bits - 4, 4);
    else high = low;
    const int fifth = bits > 4 ? 32 - 4 * bits : 4 * bits;
    ints words = {low, low, low, low, high, high, high, high};
    ints shifts = {0, bits, 2 * bits, 3 * bits, fifth, fifth + bits, fifth + 2 * bits, fifth + 3 * bits};
    *weights = __builtin_convertvector((words >> shifts) & ((1 << bits) - 1), floats) * scale + bias;
}

/* So many groups from the `first`, which counts through the whole matrix. */
INLINE void expand_groups(const Matrix *m, ptrdiff_t first, ptrdiff_t groups, int bits, floats *out) {
    const uint8_t *packed = m->packed + first * (m->group_size / 8) * bits;
    for (ptrdiff_t g = first; g < first + groups; g++) {
        const float scale = m->scales[g], bias = m->biases[g];
        for (int i = 0; i < m->group_size; i += 8, packed += bits) unpack(packed, bits, scale, bias, out++);
    }
}

INLINE float total(const floats *sum) {
    return (((*sum)[0] + (*sum)[4]) + ((*sum)[1] + (*sum)[5])) + (((*sum)[2] + (*sum)[6]) + ((*sum)[3] + (*sum)[7]));
}

INLINE float row_times(const Matrix *m, ptrdiff_t row, int bits, const floats *x) {
    const uint8_t *packed = m->packed + row * m->groups_in_row * (m->group_size / 8) * bits;
    /* Four sums, so that no addition waits for the one before it. */
    floats sums[4] = {{0}}, weights;
    for (ptrdiff_t g = row * m->groups_in_row; g < (row + 1) * m->groups_in_row; g++) {
        const float scale = m->scales[g], bias = m->biases[g];
        for (int i = 0; i < m->group_size; i += 32) {
#pragma GCC unroll 4
            for (int k = 0; k < 4; k++, packed += bits) {
                unpack(packed, bits, scale, bias, &weights);
                sums[k] += weights * *x++;
            }
        }
    }
    floats sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    return total(&sum);
}

/* For a batch's few tokens: a BLAS would copy the weights once more, which takes as long as its product.
 * Here a tile of them is expanded into the first-level cache, and meets every token there. */
enum { TILE_ROWS = 4, TILE_TOKENS = 3, TILE_INPUTS = 1024 };

INLINE void add_tile(floats weights[][TILE_INPUTS / 8], ptrdiff_t vectors, const floats *const *x, float *sums) {
    /* Twelve sums and their operands fill AVX2's sixteen registers. */
    floats tile[TILE_ROWS * TILE_TOKENS] = {{0}};
    for (ptrdiff_t k = 0; k < vectors; k++) {
#pragma GCC unroll 12
        for (int i = 0; i < TILE_ROWS * TILE_TOKENS; i++)
            tile[i] += weights[i / TILE_TOKENS][k] * x[i % TILE_TOKENS][k];
    }
#pragma GCC unroll 12
    for (int i = 0; i < TILE_ROWS * TILE_TOKENS; i++) {
        const floats sum = tile[i];
        sums[i] = total(&sum);
    }
}

/* A tile past the last row or token repeats that one, and its sums are dropped. */
INLINE void run_tiles(const Matrix *m, int bits, const float *x, ptrdiff_t tokens, float *out) {
    const ptrdiff_t inputs = m->groups_in_row * m->group_size, step = TILE_INPUTS / m->group_size;
    floats weights[TILE_ROWS][TILE_INPUTS / 8] __attribute__((aligned(64)));
    memset(out, 0, m->rows * tokens * sizeof(float));
    for (ptrdiff_t row = 0; row < m->rows; row += TILE_ROWS)
        for (ptrdiff_t g = 0; g < m->groups_in_row; g += step) {
            const ptrdiff_t groups = LEAST(step, m->groups_in_row - g);
            for (int r = 0; r < TILE_ROWS; r++)
                expand_groups(m, LEAST(row + r, m->rows - 1) * m->groups_in_row + g, groups, bits, weights[r]);
            for (ptrdiff_t token = 0; token < tokens; token += TILE_TOKENS) {
                const floats *own[TILE_TOKENS];
                float sums[TILE_ROWS * TILE_TOKENS];
                for (int t = 0; t < TILE_TOKENS; t++)
                    own[t] = (const floats *)(x + LEAST(token + t, tokens - 1) * inputs + g * m->group_size);
                add_tile(weights, groups * m->group_size / 8, own, sums);
                for (int r = 0; r < LEAST(TILE_ROWS, m->rows - row); r++)
                    for (int t = 0; t < LEAST(TILE_TOKENS, tokens - token); t++)
                        out[(row + r) * tokens + token + t] += sums[r * TILE_TOKENS + t];
            }
        }
}

INLINE void run_width(const Matrix *m, int bits, const float *x, ptrdiff_t tokens, float *out) {
    const ptrdiff_t inputs = m->groups_in_row * m->group_size;
    if (!x) expand_groups(m, 0, m->rows * m->groups_in_row, bits, (floats *)out);
    else if (tokens >= TILE_TOKENS && m->group_size <= TILE_INPUTS) run_tiles(m, bits, x, tokens, out);
    else
        for (ptrdiff_t row = 0; row < m->rows; row++)
            for (ptrdiff_t t = 0; t < tokens; t++)
                out[row * tokens + t] = row_times(m, row, bits, (const floats *)(x + t * inputs));
}

FOR_EACH_CPU static void run(const Matrix *m, int bits, const float *x, ptrdiff_t tokens, float *out) {
#define CASE(BITS) if (bits == BITS) run_width(m, BITS, x, tokens, out);
    CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(8)
}

#ifndef WITHOUT_PYTHON
/* With x [tokens, inputs], out is the weights times x, [rows, tokens]. Without, it is the weights. */
static PyObject *apply(PyObject *module, PyObject *args) {
    Py_buffer packed, scales, biases, out, x = {0};
    int group_size, bits;
    Py_ssize_t inputs;
    if (!PyArg_ParseTuple(args, "y*y*y*iinw*|y*", &packed, &scales, &biases, &group_size, &bits, &inputs, &out, &x))
        return NULL;
    int fits = group_size > 0 && group_size % 32 == 0 && inputs > 0 && inputs % group_size == 0 &&
               bits >= 2 && bits <= 8 && bits != 7;
    if (fits) {
        const Py_ssize_t row_bytes = inputs * sizeof(float), tokens = x.len / row_bytes;
        Matrix m = {packed.buf, scales.buf, biases.buf, packed.len / (inputs / 8 * bits), inputs / group_size, group_size};
        fits = scales.len == m.rows * row_bytes / group_size && biases.len == scales.len &&
               out.len == m.rows * (x.buf ? tokens * (Py_ssize_t)sizeof(float) : row_bytes);
        Py_BEGIN_ALLOW_THREADS
        if (fits) run(&m, bits, x.buf, tokens, out.buf);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&packed), PyBuffer_Release(&scales), PyBuffer_Release(&biases);
    PyBuffer_Release(&out), PyBuffer_Release(&x);
    if (!fits) return PyErr_Format(PyExc_ValueError, "the buffers do not fit the width");
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"apply", apply, METH_VARARGS, NULL}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_packed", NULL, 0, methods};

PyMODINIT_FUNC PyInit__packed(void) { return PyModule_Create(&definition); }
#endif

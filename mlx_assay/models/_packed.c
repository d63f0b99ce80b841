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

INLINE void expand_row(const Matrix *m, ptrdiff_t row, int bits, floats *out) {
    const uint8_t *packed = m->packed + row * m->groups_in_row * (m->group_size / 8) * bits;
    for (ptrdiff_t g = row * m->groups_in_row; g < (row + 1) * m->groups_in_row; g++) {
        const float scale = m->scales[g], bias = m->biases[g];
        for (int i = 0; i < m->group_size; i += 8, packed += bits) unpack(packed, bits, scale, bias, out++);
    }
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
    return ((sum[0] + sum[4]) + (sum[1] + sum[5])) + ((sum[2] + sum[6]) + (sum[3] + sum[7]));
}

INLINE void run_width(const Matrix *m, int bits, const float *x, ptrdiff_t tokens, float *out) {
    const ptrdiff_t inputs = m->groups_in_row * m->group_size;
    for (ptrdiff_t row = 0; row < m->rows; row++) {
        if (!x) expand_row(m, row, bits, (floats *)(out + row * inputs));
        for (ptrdiff_t t = 0; t < tokens; t++)
            out[row * tokens + t] = row_times(m, row, bits, (const floats *)(x + t * inputs));
    }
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

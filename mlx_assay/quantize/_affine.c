/* MLX's affine quantization in one pass from float bytes to packed words.
 *
 * The arithmetic is mx.quantize's on a CPU, operation for operation, so the bits are the same. It is written
 * as short loops of fixed length over a block that stays in L1, which compilers turn into SIMD code on both
 * x86-64 and Arm. It holds no inexact product, so a compiler that fuses multiplies and adds changes no bit. */
#ifndef WITHOUT_PYTHON
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#endif
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __FAST_MATH__
#error "-ffast-math turns divisions into products, which changes the codes"
#endif

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
#define FOR_EACH_CPU __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define FOR_EACH_CPU
#endif
#define INLINE static inline __attribute__((always_inline))

enum { BFLOAT16, FLOAT16, FLOAT32 };
enum { BLOCK = 2048, MAX_GROUPS = BLOCK / 32, CACHE_LINE = 64 };

/* A safetensors file need not align its tensors. */
typedef int16_t half_bits __attribute__((aligned(1), may_alias));
typedef int32_t float_bits __attribute__((aligned(1), may_alias));

INLINE float as_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Exact for every finite value. A float16 is shifted into place, then rescaled by the gap in exponent bias. */
INLINE float widen(int32_t bits, int dtype) {
    if (dtype == FLOAT32) return as_float(bits);
    if (dtype == BFLOAT16) return as_float((uint32_t)bits << 16);
    int32_t magnitude = bits & 0x7fff;
    float normal = as_float((magnitude << 13) + (112 << 23)), subnormal = magnitude * 0x1p-24f;
    return copysignf(magnitude < 0x400 ? subnormal : normal, as_float((uint32_t)bits << 16));
}

/* Flipping a negative float's magnitude makes integer order agree with float order. It is its own inverse. */
INLINE int16_t order16(int16_t bits) { return bits ^ ((bits >> 15) & 0x7fff); }
INLINE int32_t order32(int32_t bits) { return bits ^ ((bits >> 31) & 0x7fffffff); }

INLINE void find_range(const char *weights, int dtype, int group_size, int32_t *low, int32_t *high) {
    if (dtype == FLOAT32) {
        int32_t least = INT32_MAX, most = INT32_MIN;
#pragma GCC unroll 1
        for (int i = 0; i < group_size; i++) {
            int32_t key = order32(((const float_bits *)weights)[i]);
            least = key < least ? key : least;
            most = key > most ? key : most;
        }
        *low = order32(least), *high = order32(most);
    } else {
        int16_t least = INT16_MAX, most = INT16_MIN;
#pragma GCC unroll 1
        for (int i = 0; i < group_size; i++) {
            int16_t key = order16(((const half_bits *)weights)[i]);
            least = key < least ? key : least;
            most = key > most ? key : most;
        }
        *low = order16(least), *high = order16(most);
    }
}

/* Adding 1.5 * 2^23 rounds a float to the nearest even integer and leaves it in the low bits. The sum's bits
 * rise with its value, so they can be clamped as integers. */
INLINE int32_t nearest_code(float weight, float scale, float bias, int32_t top_code) {
    const int32_t zero = 0x4b400000;
    float shifted = (weight - bias) / scale + 0x1.8p23f;
    int32_t code;
    memcpy(&code, &shifted, sizeof code);
    code = code > zero ? code : zero;
    return (code < zero + top_code ? code : zero + top_code) - zero;
}

/* Codes fill a little-endian bit stream, so four pairs of them make `bits` bytes. */
INLINE void pack(const int32_t *restrict pairs, int count, int bits, uint8_t *restrict packed) {
    if (bits == 4) {
        for (int i = 0; i < count; i++) packed[i] = pairs[i];
    } else if (bits == 8) {
        for (int i = 0; i < count; i++) ((half_bits *)packed)[i] = pairs[i];
    } else {
        uint64_t words[BLOCK / 8];
        uint8_t bytes[BLOCK + 8];
        for (int i = 0; i < count; i++) ((half_bits *)words)[i] = pairs[i];
        for (int i = 0; i < count / 4; i++) {
            uint64_t fours = (words[i] & 0x0000ffff0000ffff) | (words[i] & 0xffff0000ffff0000) >> (16 - 2 * bits);
            words[i] = (fours & 0xffffffff) | (fours >> 32) << 4 * bits;
        }
        for (int i = 0; i < count / 4; i++) memcpy(bytes + i * bits, words + i, 8);
        memcpy(packed, bytes, count / 4 * bits);
    }
}

/* Returns whether every weight was finite. */
INLINE int quantize_block(const char *restrict weights, int groups, int dtype, int group_size, int bits,
                          uint8_t *restrict packed, float *restrict scales, float *restrict biases) {
    const int group_bytes = group_size * (dtype == FLOAT32 ? 4 : 2);
    const int32_t exponent = dtype == FLOAT32 ? 0x7f800000 : dtype == BFLOAT16 ? 0x7f80 : 0x7c00;
    const int32_t top_code = (1 << bits) - 1;
    int32_t lows[MAX_GROUPS], highs[MAX_GROUPS], pairs[BLOCK / 2];
    float divisors[MAX_GROUPS];
    int finite = 1;

    for (int g = 0; g < groups; g++) find_range(weights + g * group_bytes, dtype, group_size, lows + g, highs + g);

    for (int g = 0; g < groups; g++) {
        finite &= ((lows[g] & exponent) != exponent) & ((highs[g] & exponent) != exponent);
        float low = widen(lows[g], dtype), high = widen(highs[g], dtype);
        int from_low = fabsf(low) > fabsf(high);
        float step = (high - low) / top_code;
        step = step < 1e-7f ? 1e-7f : step;
        step = from_low ? step : -step;
        /* The end that is further from zero becomes the bias, and the step is bent so that zero is a level. */
        float edge = from_low ? low : high;
        float steps_to_zero = rintf(edge / step);
        float bent = edge / steps_to_zero;
        float scale = steps_to_zero != 0 ? bent : step;
        scales[g] = scale;
        biases[g] = steps_to_zero != 0 ? edge : 0;
        /* A huge constant group has a scale of 0. Its codes must be 0, but 0 / 0 is a NaN whose sign differs
         * between x86-64 and Arm, and the sign would choose the code. */
        divisors[g] = scale != 0 ? scale : 1;
    }

    for (int g = 0; g < groups; g++) {
        const float_bits *words = (const float_bits *)(weights + g * group_bytes);
        const float scale = divisors[g], bias = biases[g];
        /* This loop waits for division and the first for memory, so the next block is fetched meanwhile. */
        for (int i = 0; i < group_bytes; i += CACHE_LINE)
            __builtin_prefetch((const void *)((uintptr_t)words + groups * group_bytes + i));
#pragma GCC unroll 1
        for (int i = 0; i < group_size / 2; i++) {
            /* One word holds two 16-bit weights, and shifts part them with no shuffle. */
            float even = widen(dtype == FLOAT32 ? words[2 * i] : words[i], dtype);
            float odd = widen(dtype == FLOAT32 ? words[2 * i + 1] : words[i] >> 16, dtype);
            pairs[g * (group_size / 2) + i] =
                nearest_code(even, scale, bias, top_code) | nearest_code(odd, scale, bias, top_code) << bits;
        }
    }
    pack(pairs, groups * group_size / 2, bits, packed);
    return finite;
}

FOR_EACH_CPU static int quantize_all(const char *weights, ptrdiff_t groups, int dtype, int group_size, int bits,
                                     uint8_t *packed, float *scales, float *biases) {
    const int per_block = BLOCK / group_size, group_bytes = group_size * (dtype == FLOAT32 ? 4 : 2);
    int finite = 1;
    for (ptrdiff_t g = 0; g < groups; g += per_block) {
        int count = groups - g < per_block ? groups - g : per_block;
        /* Constant arguments give each loop its fixed length. */
#define CASE(DTYPE, GROUP_SIZE)                                                                \
    if (dtype == DTYPE && group_size == GROUP_SIZE)                                            \
        finite &= quantize_block(weights + g * group_bytes, count, DTYPE, GROUP_SIZE, bits,    \
                                 packed + g * (GROUP_SIZE / 8) * bits, scales + g, biases + g);
#define CASES(DTYPE) CASE(DTYPE, 32) CASE(DTYPE, 64) CASE(DTYPE, 128)
        CASES(BFLOAT16) CASES(FLOAT16) CASES(FLOAT32)
    }
    return finite;
}

#ifndef WITHOUT_PYTHON
static PyObject *quantize(PyObject *module, PyObject *args) {
    Py_buffer weights, packed, scales, biases;
    int dtype, group_size, bits, finite = -1;
    if (!PyArg_ParseTuple(args, "y*iiiw*w*w*", &weights, &dtype, &group_size, &bits, &packed, &scales, &biases))
        return NULL;
    Py_ssize_t groups = scales.len / sizeof(float);
    if (dtype >= BFLOAT16 && dtype <= FLOAT32 && bits >= 2 && bits <= 8 &&
        (group_size == 32 || group_size == 64 || group_size == 128) && biases.len == scales.len &&
        weights.len == groups * group_size * (dtype == FLOAT32 ? 4 : 2) &&
        packed.len == groups * group_size / 8 * bits) {
        Py_BEGIN_ALLOW_THREADS
        finite = quantize_all(weights.buf, groups, dtype, group_size, bits, packed.buf, scales.buf, biases.buf);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&weights), PyBuffer_Release(&packed), PyBuffer_Release(&scales), PyBuffer_Release(&biases);
    if (finite < 0) return PyErr_Format(PyExc_ValueError, "the buffers do not fit the width");
    return PyBool_FromLong(finite);
}

static PyMethodDef methods[] = {{"quantize", quantize, METH_VARARGS, NULL}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_affine", NULL, 0, methods};

PyMODINIT_FUNC PyInit__affine(void) { return PyModule_Create(&definition); }
#endif

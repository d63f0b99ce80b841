/* The grid search of grids.py for a CPU: choose a group's scale, bias and codes, with error feedback.
 *
 * Rows are independent, so each loop runs over a fixed number of them, which compilers turn into SIMD code on
 * both x86-64 and Arm. No sum crosses rows. A row's result is therefore the same in whichever call it is. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef __FAST_MATH__
#error "-ffast-math removes the addition that rounds"
#endif

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
#define FOR_EACH_CPU __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define FOR_EACH_CPU
#endif
#define INLINE static inline __attribute__((always_inline))
#define EACH_ROW _Pragma("GCC unroll 1") for (int r = 0; r < ROWS; r++)

enum { ROWS = 32, MAX_GROUP = 128, MAX_FINALISTS = 64, PANEL = 8 };
typedef float Rows[ROWS] __attribute__((aligned(64)));

typedef struct {
    int size, finalists, starts;
    float top_code;
    const float *clips;   /* [starts, 2]: the share of the range that each end moves in by */
    float epsilon, least; /* the stored dtype's, and its smallest normal number */
} Search;

/* The loss of errors e is the sum of costs * (U^T e)^2. With no feedback, U is the identity. */
typedef struct {
    const float *shares, *costs;
    float ones[MAX_GROUP], total; /* U^T 1, and its loss */
    Rows mean;                    /* the constant that is nearest to the weights */
    Rows centred[MAX_GROUP];      /* U^T (weights - mean) */
} Metric;

typedef struct {
    Rows scale, bias, loss;
} Grid;

INLINE float clamp(float value, float low, float high) {
    value = value > low ? value : low;
    return value < high ? value : high;
}

INLINE float nearest(float value) { return value + 0x1.8p23f - 0x1.8p23f; }

INLINE float as_stored(float value, const Search *search) {
    uint32_t bits;
    float power;
    memcpy(&bits, &value, sizeof bits);
    bits &= 0x7f800000;
    memcpy(&power, &bits, sizeof power);
    float step = (power > search->least ? power : search->least) * search->epsilon;
    return rintf(value / step) * step;
}

INLINE void measure(Metric *restrict metric, const Rows *restrict weights, int size, int feedback) {
    Rows sum = {0};
    metric->total = 0;
    for (int j = 0; j < size; j++) {
        /* Measured from a member, a group of equal weights stays exact. */
        Rows value;
        float one = 1;
        EACH_ROW value[r] = weights[j][r] - weights[0][r];
        for (int i = 0; feedback && i < j; i++) {
            const float share = metric->shares[i * size + j];
            one += share;
            EACH_ROW value[r] += share * (weights[i][r] - weights[0][r]);
        }
        const float weight = metric->costs[j] * one;
        metric->ones[j] = one, metric->total += weight * one;
        EACH_ROW metric->centred[j][r] = value[r], sum[r] += weight * value[r];
    }
    EACH_ROW sum[r] /= metric->total, metric->mean[r] = weights[0][r] + sum[r];
    for (int j = 0; j < size; j++) EACH_ROW metric->centred[j][r] -= metric->ones[j] * sum[r];
}

/* Round on a grid, and then move the grid to where it fits those codes best.
 *
 * Codes count from the one nearest to the mean, and the fit is of what rounding missed by. Both keep the sums
 * small, so that float32 is enough for 8 bits and for a column that outweighs the others. */
INLINE void try_grid(Grid *restrict grid, Rows *restrict codes, const Metric *restrict metric,
                     const Search *restrict search, int feedback) {
    const int size = search->size;
    Rows inverse, middle, phase, low, high, owed[MAX_GROUP], panel[PANEL];
    Rows code_sum = {0}, code_squares = {0}, miss_sum = {0}, miss_squares = {0}, products = {0};
    EACH_ROW {
        inverse[r] = fabsf(grid->scale[r]) > 1e-30f ? 1 / grid->scale[r] : 0;
        const float place = (metric->mean[r] - grid->bias[r]) * inverse[r];
        middle[r] = nearest(clamp(place, 0, search->top_code));
        phase[r] = place - middle[r], low[r] = -middle[r], high[r] = search->top_code - middle[r];
    }
    if (feedback) memset(owed, 0, size * sizeof(Rows));
    for (int start = 0; start < size; start += PANEL) {
        for (int j = start; j < start + PANEL; j++) {
            const float cost = metric->costs[j], one = feedback ? metric->ones[j] : 1, weight = cost * one;
            EACH_ROW {
                const float before = feedback ? owed[j][r] : 0;
                const float wanted = metric->centred[j][r] * inverse[r] + one * phase[r] - before;
                const float code = nearest(clamp(wanted, low[r], high[r]));
                const float miss = wanted - code, spread = feedback ? code + before : code;
                if (feedback) panel[j - start][r] = code, codes[j][r] = code + middle[r];
                code_sum[r] += weight * spread, miss_sum[r] += weight * miss;
                code_squares[r] += cost * spread * spread, products[r] += cost * spread * miss;
                miss_squares[r] += cost * miss * miss;
            }
            for (int later = j + 1; feedback && later < start + PANEL; later++) {
                const float share = metric->shares[j * size + later];
                EACH_ROW owed[later][r] += share * panel[j - start][r];
            }
        }
        for (int later = start + PANEL; feedback && later < size; later++) {
            const float *shares = metric->shares + start * size + later;
            EACH_ROW {
                float sum = owed[later][r];
#pragma GCC unroll 8
                for (int i = 0; i < PANEL; i++) sum += shares[i * size] * panel[i][r];
                owed[later][r] = sum;
            }
        }
    }
    EACH_ROW {
        const float code_mean = code_sum[r] / metric->total, miss_mean = miss_sum[r] / metric->total;
        const float variance = code_squares[r] - code_mean * code_sum[r];
        const float covariance = products[r] - code_mean * miss_sum[r];
        const float old = grid->scale[r], slope = variance > 0 ? covariance / variance : 0;
        const float scale = as_stored(old + old * slope, search), change = scale - old;
        const float exact = metric->mean[r] - scale * (middle[r] + code_mean), bias = as_stored(exact, search);
        grid->scale[r] = scale, grid->bias[r] = bias;
        grid->loss[r] = old * old * (miss_squares[r] - miss_mean * miss_sum[r]) - 2 * old * change * covariance +
                        change * change * variance + metric->total * (exact - bias) * (exact - bias);
    }
}

/* Leave the better of two grids in `first`, for each row. */
INLINE void order(Grid *restrict first, Grid *restrict second) {
    EACH_ROW {
        const int swap = second->loss[r] < first->loss[r];
#define ORDER(PART)                                                \
    const float PART##1 = first->PART[r], PART##2 = second->PART[r]; \
    first->PART[r] = swap ? PART##2 : PART##1, second->PART[r] = swap ? PART##1 : PART##2;
        ORDER(scale) ORDER(bias) ORDER(loss)
    }
}

/* What the search holds for one run of rows. */
typedef struct {
    Metric metric;
    Grid finalists[MAX_FINALISTS], best;
    Rows weights[MAX_GROUP], tried[MAX_GROUP], codes[MAX_GROUP];
} Tile;

FOR_EACH_CPU static void search_tile(Tile *restrict tile, const Search *restrict search) {
    const int size = search->size;
    Rows low, high;
    EACH_ROW low[r] = high[r] = tile->weights[0][r];
    for (int j = 1; j < size; j++) EACH_ROW {
        const float weight = tile->weights[j][r];
        low[r] = weight < low[r] ? weight : low[r], high[r] = weight > high[r] ? weight : high[r];
    }
    measure(&tile->metric, tile->weights, size, 0);
    for (int start = 0; start < search->starts; start++) {
        const float below = search->clips[2 * start], above = search->clips[2 * start + 1];
        Grid grid;
        EACH_ROW {
            grid.scale[r] = (high[r] - low[r]) * ((1 - below - above) / search->top_code);
            grid.bias[r] = low[r] + below * (high[r] - low[r]);
        }
        try_grid(&grid, NULL, &tile->metric, search, 0);
        for (int k = 0; k < start && k < search->finalists; k++) order(tile->finalists + k, &grid);
        if (start < search->finalists) tile->finalists[start] = grid;
    }
    measure(&tile->metric, tile->weights, size, 1);
    for (int k = 0; k < search->finalists; k++) {
        Grid grid = tile->finalists[k];
        try_grid(&grid, k ? tile->tried : tile->codes, &tile->metric, search, 1);
        for (int j = 0; k && j < size; j++) EACH_ROW {
            const float tried = tile->tried[j][r], held = tile->codes[j][r];
            tile->codes[j][r] = grid.loss[r] < tile->best.loss[r] ? tried : held;
        }
        if (k) order(&tile->best, &grid);
        else tile->best = grid;
    }
}

/* Weights and codes are [stack, size, rows]. Of the tiles, this takes every `parts`-th from `part` on. */
static int search_all(const Search *search, const float *weights, const float *shares, const float *costs,
                      ptrdiff_t stack, ptrdiff_t rows, int part, int parts, float *codes, float *scales,
                      float *biases) {
    Tile *tile = aligned_alloc(64, sizeof(Tile));
    if (!tile) return 0;
    const ptrdiff_t size = search->size, tiles = (rows + ROWS - 1) / ROWS;
    for (ptrdiff_t index = part; index < stack * tiles; index += parts) {
        const ptrdiff_t matrix = index / tiles, first = index % tiles * ROWS, at = matrix * size * rows + first;
        const size_t bytes = (rows - first < ROWS ? rows - first : ROWS) * sizeof(float);
        if (bytes < sizeof(Rows)) memset(tile->weights, 0, sizeof tile->weights);
        for (int j = 0; j < size; j++) memcpy(tile->weights[j], weights + at + j * rows, bytes);
        tile->metric.shares = shares + matrix * size * size, tile->metric.costs = costs + matrix * size;
        search_tile(tile, search);
        for (int j = 0; j < size; j++) memcpy(codes + at + j * rows, tile->codes[j], bytes);
        memcpy(scales + matrix * rows + first, tile->best.scale, bytes);
        memcpy(biases + matrix * rows + first, tile->best.bias, bytes);
    }
    free(tile);
    return 1;
}

static PyObject *search_grids(PyObject *module, PyObject *args) {
    Py_buffer weights, shares, costs, clips, codes, scales, biases;
    Search search;
    int part, parts, done = -1;
    if (!PyArg_ParseTuple(args, "y*y*y*y*iifffw*w*w*ii", &weights, &shares, &costs, &clips, &search.size,
                          &search.finalists, &search.top_code, &search.epsilon, &search.least, &codes, &scales,
                          &biases, &part, &parts))
        return NULL;
    const Py_ssize_t size = search.size, number = sizeof(float);
    search.clips = clips.buf, search.starts = clips.len / (2 * number);
    if (size > 0 && size <= MAX_GROUP && size % PANEL == 0 && costs.len >= size * number && 0 <= part &&
        part < parts && 0 < search.finalists && search.finalists <= MAX_FINALISTS &&
        search.finalists <= search.starts) {
        const Py_ssize_t stack = costs.len / (size * number), rows = scales.len / (stack * number);
        if (shares.len == stack * size * size * number && weights.len == stack * size * rows * number &&
            codes.len == weights.len && biases.len == scales.len) {
            Py_BEGIN_ALLOW_THREADS
            done = search_all(&search, weights.buf, shares.buf, costs.buf, stack, rows, part, parts, codes.buf,
                              scales.buf, biases.buf);
            Py_END_ALLOW_THREADS
        }
    }
    Py_buffer *buffers[] = {&weights, &shares, &costs, &clips, &codes, &scales, &biases};
    for (size_t i = 0; i < sizeof buffers / sizeof *buffers; i++) PyBuffer_Release(buffers[i]);
    if (done < 0) return PyErr_Format(PyExc_ValueError, "the buffers do not fit the search");
    if (!done) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"search", search_grids, METH_VARARGS, NULL}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_grids", NULL, 0, methods};

PyMODINIT_FUNC PyInit__grids(void) { return PyModule_Create(&definition); }

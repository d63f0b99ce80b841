/* Runs one kernel with no Python, so that an emulator can: arrays in on stdin, and arrays out on stdout.
 *
 * driver BITS GROUP_SIZE ROWS INPUTS N, where N is the dtype for rounding and the tokens for a product. */
#define WITHOUT_PYTHON
#include KERNEL
#include <stdio.h>
#include <stdlib.h>

static void *input(size_t size) {
    void *data = malloc(size);
    if (fread(data, 1, size, stdin) != size) exit(1);
    return data;
}

int main(int argc, char **argv) {
    const int bits = atoi(argv[1]), group_size = atoi(argv[2]), n = atoi(argv[5]);
    const size_t rows = atol(argv[3]), inputs = atol(argv[4]);
    const size_t groups = rows * inputs / group_size, packed_bytes = rows * inputs / 8 * bits;
#ifdef ROUNDING
    const char *weights = input(rows * inputs * (n == FLOAT32 ? 4 : 2));
    const size_t size = packed_bytes + 2 * groups * sizeof(float);
    uint8_t *out = malloc(size);
    float *scales = (float *)(out + packed_bytes);
    if (!quantize_all(weights, groups, n, group_size, bits, out, scales, scales + groups)) return 0;
#else
    Matrix m = {.rows = rows, .groups_in_row = inputs / group_size, .group_size = group_size};
    m.packed = input(packed_bytes);
    m.scales = input(groups * sizeof(float));
    m.biases = input(groups * sizeof(float));
    const size_t size = rows * (n ? n : inputs) * sizeof(float);
    float *out = malloc(size);
    run(&m, bits, n ? input(n * inputs * sizeof(float)) : NULL, n, out);
#endif
    return fwrite(out, 1, size, stdout) != size;
}

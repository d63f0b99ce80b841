/* Gives scipy-openblas32's prefixed sgemm the plain name that MLX links against.
 * OpenBLAS is opened on the first call, so commands that multiply nothing never start its threads. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef void sgemm_function(int, int, int, int, int, int, float, const float *, int, const float *, int,
                            float, float *, int);

static char *library_path;
static sgemm_function *tuned_sgemm;
static void (*set_threads)(int);
static int all_threads;
static atomic_int neighbours;
static pthread_once_t opened = PTHREAD_ONCE_INIT;

void forward_cblas_to(const char *path) { library_path = strdup(path); }

/* While any other process is counted here, products take half of the threads. */
void add_blas_neighbours(int count) { neighbours += count; }

static void *required(void *found) {
    if (!found) {
        fprintf(stderr, "Error: %s. Reinstall scipy-openblas32.\n", dlerror());
        _Exit(2);
    }
    return found;
}

static void open_library(void) {
    void *library = required(dlopen(library_path, RTLD_NOW | RTLD_LOCAL));
    tuned_sgemm = (sgemm_function *)required(dlsym(library, "scipy_cblas_sgemm"));
    set_threads = (void (*)(int))required(dlsym(library, "scipy_openblas_set_num_threads"));
    all_threads = ((int (*)(void))required(dlsym(library, "scipy_openblas_get_num_threads")))();
}

void cblas_sgemm(int order, int transpose_a, int transpose_b, int m, int n, int k, float alpha,
                 const float *a, int lda, const float *b, int ldb, float beta, float *c, int ldc) {
    pthread_once(&opened, open_library);
    set_threads(neighbours && all_threads > 1 ? all_threads / 2 : all_threads);
    tuned_sgemm(order, transpose_a, transpose_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
}

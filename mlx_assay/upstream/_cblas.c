/* Gives scipy-openblas32's prefixed sgemm the plain name that MLX links against.
 * OpenBLAS is opened on the first call, so commands that multiply nothing never start its threads. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef void sgemm_function(int, int, int, int, int, int, float, const float *, int, const float *, int,
                            float, float *, int);

static char *library_path;
static sgemm_function *tuned_sgemm;
static pthread_once_t opened = PTHREAD_ONCE_INIT;

void forward_cblas_to(const char *path) { library_path = strdup(path); }

static void open_library(void) {
    void *library = dlopen(library_path, RTLD_NOW | RTLD_LOCAL);
    tuned_sgemm = library ? (sgemm_function *)dlsym(library, "scipy_cblas_sgemm") : NULL;
    if (!tuned_sgemm) {
        fprintf(stderr, "Error: %s. Reinstall scipy-openblas32.\n", dlerror());
        _Exit(2);
    }
}

void cblas_sgemm(int order, int transpose_a, int transpose_b, int m, int n, int k, float alpha,
                 const float *a, int lda, const float *b, int ldb, float beta, float *c, int ldc) {
    pthread_once(&opened, open_library);
    tuned_sgemm(order, transpose_a, transpose_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
}

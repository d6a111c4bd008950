// The two functions of libcuda that count GPUs, for a machine that has two.

#include <stdlib.h>
#include <string.h>

static int count() {
    const char* listed = getenv("CUDA_VISIBLE_DEVICES");
    return !listed ? 2 : !*listed ? 0 : strchr(listed, ',') ? 2 : 1;
}

extern "C" int cuInit(unsigned) { return count() ? 0 : 100; }
extern "C" int cuDeviceGetCount(int* result) { return *result = count(), 0; }

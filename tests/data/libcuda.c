// A stand-in for NVIDIA's driver. It has one GPU, whose memory is the host's, and runs no kernel.
// It has only functions that the driver of CUDA 12.0 has, and refuses code that a real one would.
//
//   STAND_IN_SM       the GPU's compute capability, such as 89
//   STAND_IN_CUDA     the newest CUDA that the driver runs, such as 12040
//   STAND_IN_NO_VMM   if set, there is no virtual memory API, as on some virtual GPUs

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, OUT_OF_MEMORY = 2, NO_BINARY_FOR_GPU = 209, UNSUPPORTED_PTX = 222, NOT_SUPPORTED = 801 };
enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76, SHARED_BYTES = 97 };

// What each handle points to.
static int thing;

static int setting(const char *name) { return atoi(getenv(name)); }

#define DOES_NOTHING(name) int name(void) { return OK; }
#define GIVES_A_HANDLE(name) int name(void **handle) { *handle = &thing; return OK; }
#define GIVES(name, value) int name(int *result) { *result = value; return OK; }

DOES_NOTHING(cuInit)
DOES_NOTHING(cuCtxSetCurrent)
DOES_NOTHING(cuCtxSynchronize)
DOES_NOTHING(cuDevicePrimaryCtxRelease_v2)
DOES_NOTHING(cuEventDestroy_v2)
DOES_NOTHING(cuEventRecord)
DOES_NOTHING(cuEventSynchronize)
DOES_NOTHING(cuFuncSetAttribute)
DOES_NOTHING(cuGraphDestroy)
DOES_NOTHING(cuGraphExecDestroy)
DOES_NOTHING(cuGraphLaunch)
DOES_NOTHING(cuLaunchKernelEx)
DOES_NOTHING(cuMemMap)
DOES_NOTHING(cuMemRelease)
DOES_NOTHING(cuMemSetAccess)
DOES_NOTHING(cuMemUnmap)
DOES_NOTHING(cuModuleUnload)
DOES_NOTHING(cuStreamBeginCapture_v2)
DOES_NOTHING(cuStreamDestroy_v2)
DOES_NOTHING(cuStreamSynchronize)
DOES_NOTHING(cuStreamWaitEvent)
DOES_NOTHING(cuTensorMapEncodeTiled)
GIVES_A_HANDLE(cuCtxGetCurrent)
GIVES_A_HANDLE(cuDevicePrimaryCtxRetain)
GIVES_A_HANDLE(cuEventCreate)
GIVES_A_HANDLE(cuGraphInstantiateWithFlags)
GIVES_A_HANDLE(cuMemCreate)
GIVES_A_HANDLE(cuModuleGetFunction)
GIVES_A_HANDLE(cuStreamCreate)
GIVES(cuDeviceGet, 0)
GIVES(cuDeviceGetCount, 1)
GIVES(cuDriverGetVersion, setting("STAND_IN_CUDA"))
GIVES(cuFuncGetAttribute, 0)

int cuGetErrorString(int error, const char **text) {
    *text = "refused by the stand-in";
    return OK;
}

int cuDeviceGetName(char *name, int size) {
    snprintf(name, size, "Stand-in");
    return OK;
}

int cuDeviceGetPCIBusId(char *address, int size) {
    snprintf(address, size, "0000:3B:00.0");
    return OK;
}

int cuDeviceGetAttribute(int *value, int attribute) {
    int sm = setting("STAND_IN_SM");
    switch (attribute) {
        case MULTIPROCESSORS: *value = 100; break;
        case MAJOR: *value = sm / 10; break;
        case MINOR: *value = sm % 10; break;
        case SHARED_BYTES: *value = (sm >= 90 && sm < 120 ? 227 : 99) << 10; break;
        default: *value = 0;
    }
    return OK;
}

// Machine code must be for this GPU, and PTX no newer than the driver.
int cuModuleLoadData(void **module, const char *code) {
    int major = 0, minor = 0, driver = setting("STAND_IN_CUDA");
    *module = &thing;
    if (memcmp(code, "\177ELF", 4) == 0) {
        // Version 8 of the format moved the capability by a byte.
        int is_new = code[8] >= 8, sm = (uint8_t)code[48 + is_new];
        return sm == setting("STAND_IN_SM") ? OK : NO_BINARY_FOR_GPU;
    }
    sscanf(strstr(code, "release "), "release %d.%d", &major, &minor);
    return 1000 * major + 10 * minor <= driver ? OK : UNSUPPORTED_PTX;
}

int cuStreamEndCapture(void *stream, void **graph) {
    *graph = &thing;
    return OK;
}

// cudarc asks for `cuEventElapsedTime_v2`, which came with CUDA 12.8.
int cuEventElapsedTime(float *ms) {
    *ms = 0.25;
    return OK;
}

int cuMemAlloc_v2(void **address, size_t bytes) {
    return (*address = aligned_alloc(256, (bytes + 255) / 256 * 256)) ? OK : OUT_OF_MEMORY;
}

int cuMemFree_v2(void *address) {
    free(address);
    return OK;
}

int cuMemsetD8_v2(void *address, uint8_t value, size_t bytes) {
    memset(address, value, bytes);
    return OK;
}

int cuMemcpyHtoD_v2(void *to, const void *from, size_t bytes) {
    memcpy(to, from, bytes);
    return OK;
}

int cuMemcpyDtoH_v2(void *to, const void *from, size_t bytes) { return cuMemcpyHtoD_v2(to, from, bytes); }

int cuMemGetAllocationGranularity(size_t *unit) {
    *unit = 2 << 20;
    return getenv("STAND_IN_NO_VMM") ? NOT_SUPPORTED : OK;
}

int cuMemAddressReserve(void **address, size_t bytes) { return cuMemAlloc_v2(address, bytes); }

int cuMemAddressFree(void *address) { return cuMemFree_v2(address); }

// The few functions of libcuda that the product reaches through PyCUDA, on top of emulator.h.
// Like the real driver it wants a current context, a fatbin, and copies that stay inside their allocation.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <string>

#define API extern "C" __attribute__((visibility("default"))) int
#define NEEDS_CONTEXT if (!depth) return INVALID_CONTEXT

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, NOT_FOUND = 500 };
constexpr size_t CAPACITY = size_t(4) << 30;
static thread_local int depth;  // of the stack of contexts
static std::map<char*, size_t>& allocations = *new std::map<char*, size_t>;

static bool allocated(char* start, size_t bytes) {
    auto after = allocations.upper_bound(start);
    return after != allocations.begin() && (--after, start + bytes <= after->first + after->second);
}

API cuInit(unsigned) { return SUCCESS; }
API cuDriverGetVersion(int* version) { return *version = 13000, SUCCESS; }
API cuDeviceGetCount(int* count) { return *count = 1, SUCCESS; }
API cuDeviceGet(int* device, int) { return *device = 0, SUCCESS; }
API cuDeviceGetName(char* name, int, int) { return strcpy(name, "stand-in"), SUCCESS; }
API cuDeviceComputeCapability(int* major, int* minor, int) { return *major = 8, *minor = 6, SUCCESS; }
API cuDeviceGetAttribute(int* value, int attribute, int) { return *value = attribute == 75 ? 8 : 6, SUCCESS; }
API cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = CAPACITY, SUCCESS; }
API cuDevicePrimaryCtxRetain(void** context, int) { return *context = &allocations, SUCCESS; }
API cuDevicePrimaryCtxRelease_v2(int) { return SUCCESS; }
API cuCtxPushCurrent_v2(void*) { return depth++, SUCCESS; }
API cuCtxPopCurrent_v2(void**) { NEEDS_CONTEXT; return depth--, SUCCESS; }
API cuModuleUnload(void*) { return SUCCESS; }
API cuFuncSetBlockShape(void*, int, int, int) { return SUCCESS; }

API cuModuleLoadDataEx(void** module, const unsigned* image, unsigned, void*, void*) {
    NEEDS_CONTEXT;
    *module = &allocations;
    return *image == 0xBA55ED50 ? SUCCESS : INVALID_IMAGE;
}

API cuModuleGetFunction(void** function, void*, const char* name) {
    NEEDS_CONTEXT;
    *function = dlsym(RTLD_DEFAULT, (std::string("emulate_") + name).c_str());
    return *function ? SUCCESS : NOT_FOUND;
}

API cuMemAlloc_v2(char** address, size_t bytes) {
    NEEDS_CONTEXT;
    if (!bytes || bytes > CAPACITY) return bytes ? OUT_OF_MEMORY : INVALID_VALUE;
    allocations[*address = (char*)memset(malloc(bytes), 0xff, bytes)] = bytes;
    return SUCCESS;
}

API cuMemFree_v2(char* address) {
    NEEDS_CONTEXT;
    return allocations.erase(address) ? (free(address), SUCCESS) : INVALID_VALUE;
}

API cuMemsetD32_v2(char* address, unsigned value, size_t words) {
    NEEDS_CONTEXT;
    return !value && allocated(address, 4 * words) ? (memset(address, 0, 4 * words), SUCCESS) : INVALID_VALUE;
}

API cuMemcpyHtoD_v2(char* device, const void* host, size_t bytes) {
    NEEDS_CONTEXT;
    return allocated(device, bytes) ? (memcpy(device, host, bytes), SUCCESS) : INVALID_VALUE;
}

API cuMemcpyDtoH_v2(void* host, char* device, size_t bytes) {
    NEEDS_CONTEXT;
    return allocated(device, bytes) ? (memcpy(host, device, bytes), SUCCESS) : INVALID_VALUE;
}

// Everything runs at once, so streams and events have nothing to do.
API cuStreamCreate(void** stream, unsigned) { NEEDS_CONTEXT; return *stream = &allocations, SUCCESS; }
API cuStreamSynchronize(void*) { NEEDS_CONTEXT; return SUCCESS; }
API cuStreamDestroy_v2(void*) { return SUCCESS; }
API cuEventCreate(void** event, unsigned) { NEEDS_CONTEXT; return *event = &allocations, SUCCESS; }
API cuEventRecord(void*, void*) { NEEDS_CONTEXT; return SUCCESS; }
API cuEventSynchronize(void*) { NEEDS_CONTEXT; return SUCCESS; }
API cuEventDestroy_v2(void*) { return SUCCESS; }
API cuMemHostAlloc(void** host, size_t bytes, unsigned) { NEEDS_CONTEXT; return *host = malloc(bytes), SUCCESS; }
API cuMemFreeHost(void* host) { return free(host), SUCCESS; }
API cuMemcpyHtoDAsync_v2(char* device, const void* host, size_t bytes, void*) { return cuMemcpyHtoD_v2(device, host, bytes); }
API cuMemcpyDtoHAsync_v2(void* host, char* device, size_t bytes, void*) { return cuMemcpyDtoH_v2(host, device, bytes); }

// PyCUDA passes the arguments in `extra`: a marker, their buffer, a marker, and a pointer to its size.
API cuLaunchKernel(int (*kernel)(unsigned, unsigned, unsigned, unsigned, const void*, size_t), unsigned x, unsigned y,
                   unsigned z, unsigned threads, unsigned, unsigned, unsigned, void*, void**, void** extra) {
    NEEDS_CONTEXT;
    return kernel(x, y, z, threads, extra[1], *(size_t*)extra[3]) ? INVALID_VALUE : SUCCESS;
}

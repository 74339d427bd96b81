// The few functions of libcuda that the product reaches, on top of the emulated kernels.
// Those are in the folder STAND_IN_KERNELS, as PRECISION.so, and a fatbin names its precision.
// Like the real driver it wants a current context, a fatbin, and copies that stay inside their allocation.
// Its streams are as lazy as they may be: nothing runs until the host waits for it, so a missing wait shows.
// With STAND_IN_NO_GRAPHS set, graphs cannot be made. With STAND_IN_LOG set, that file gets a line for each call of note.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#define API extern "C" __attribute__((visibility("default"))) int
#define NEEDS_CONTEXT std::lock_guard lock(mutex); if (!depth) return INVALID_CONTEXT

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, NOT_FOUND = 500, NOT_SUPPORTED = 801 };
constexpr size_t CAPACITY = size_t(4) << 30;
static std::recursive_mutex& mutex = *new std::recursive_mutex;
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

static std::map<void*, unsigned>& shared_limits = *new std::map<void*, unsigned>;
API cuFuncSetAttribute(void* function, int attribute, int bytes) {  // 64 KB is the most that sm_75 allows
    NEEDS_CONTEXT;
    return attribute == 8 && bytes <= 64 << 10 ? (shared_limits[function] = bytes, SUCCESS) : INVALID_VALUE;
}

API cuModuleLoadDataEx(void** module, const unsigned* image, unsigned, void*, void*) {
    NEEDS_CONTEXT;
    const char* name = *image == 0xBA55ED50 ? (char*)memmem(image, image[2], "kernels in ", 11) : nullptr;  // [2] is its size
    *module = name ? dlopen((getenv("STAND_IN_KERNELS") + ("/" + std::string(name + 11, 4)) + ".so").c_str(), RTLD_NOW) : nullptr;
    return *module ? SUCCESS : INVALID_IMAGE;
}

API cuModuleGetFunction(void** function, void* module, const char* name) {
    NEEDS_CONTEXT;
    *function = dlsym(module, (std::string("emulate_") + name).c_str());
    return *function ? SUCCESS : NOT_FOUND;
}

API cuMemAlloc_v2(char** address, size_t bytes) {
    NEEDS_CONTEXT;
    if (!bytes || bytes > CAPACITY) return bytes ? OUT_OF_MEMORY : INVALID_VALUE;
    allocations[*address = (char*)memset(aligned_alloc(256, bytes / 256 * 256 + 256), 0xff, bytes)] = bytes;
    return SUCCESS;
}

API cuMemFree_v2(char* address) {
    NEEDS_CONTEXT;
    return allocations.erase(address) ? (free(address), SUCCESS) : INVALID_VALUE;
}

API cuMemHostAlloc(void** host, size_t bytes, unsigned) { NEEDS_CONTEXT; return *host = memset(malloc(bytes), 0xff, bytes), SUCCESS; }
API cuMemFreeHost(void* host) { return free(host), SUCCESS; }

using Work = std::function<void()>;
using Graph = std::vector<Work>;

struct Stream {
    std::vector<Work> queue;
    size_t done = 0;
    Graph* capture = nullptr;

    int add(Work work) { return (capture ? *capture : queue).push_back(work), SUCCESS; }
    void run_to(size_t end) {
        while (done < end) Work(std::move(queue[done++]))();
    }
};

struct Event {
    Stream* stream = nullptr;
    size_t place = 0;
    Graph* capture = nullptr;

    void wait() const {
        if (stream) stream->run_to(place);
    }
};

static void note(const char* line) {
    if (FILE* log = getenv("STAND_IN_LOG") ? fopen(getenv("STAND_IN_LOG"), "a") : nullptr) fprintf(log, "%s\n", line), fclose(log);
}

API cuStreamCreate(Stream** stream, unsigned) { NEEDS_CONTEXT; return *stream = new Stream, SUCCESS; }
API cuStreamSynchronize(Stream* stream) { NEEDS_CONTEXT; return note("drain"), stream->run_to(stream->queue.size()), SUCCESS; }
API cuStreamDestroy_v2(Stream*) { return SUCCESS; }
API cuEventCreate(Event** event, unsigned) { NEEDS_CONTEXT; return *event = new Event, SUCCESS; }
API cuEventRecord(Event* event, Stream* stream) { NEEDS_CONTEXT; return *event = {stream, stream->queue.size(), stream->capture}, SUCCESS; }
API cuEventDestroy_v2(Event* event) { return delete event, SUCCESS; }

API cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
    NEEDS_CONTEXT;
    return event->capture ? (stream->capture = event->capture, SUCCESS) : stream->add([then = *event] { then.wait(); });
}

API cuEventSynchronize(Event* event) {
    NEEDS_CONTEXT;
    if (event->stream && event->stream->done < event->place) note(event->place == event->stream->queue.size() ? "drain" : "wait");
    return event->wait(), SUCCESS;
}

API cuMemsetD32Async(char* address, unsigned value, size_t words, Stream* stream) {
    NEEDS_CONTEXT;
    return !value && allocated(address, 4 * words) ? stream->add([=] { memset(address, 0, 4 * words); }) : INVALID_VALUE;
}

static int copy(char* target, char* source, size_t bytes, Stream* stream, bool to_device, bool from_device) {
    NEEDS_CONTEXT;
    if ((to_device && !allocated(target, bytes)) || (from_device && !allocated(source, bytes))) return INVALID_VALUE;
    return stream->add([=] { memcpy(target, source, bytes); });
}

API cuMemcpyHtoDAsync_v2(char* target, char* source, size_t bytes, Stream* stream) { return copy(target, source, bytes, stream, true, false); }
API cuMemcpyDtoHAsync_v2(char* target, char* source, size_t bytes, Stream* stream) { return copy(target, source, bytes, stream, false, true); }
API cuMemcpyDtoDAsync_v2(char* target, char* source, size_t bytes, Stream* stream) { return copy(target, source, bytes, stream, true, true); }

// PyCUDA passes the arguments in `extra`: a marker, their buffer, a marker, and a pointer to its size.
API cuLaunchKernel(int (*kernel)(unsigned, unsigned, unsigned, unsigned, unsigned, const void*, size_t), unsigned x, unsigned y,
                   unsigned z, unsigned threads, unsigned, unsigned, unsigned shared, Stream* stream, void**, void** extra) {
    NEEDS_CONTEXT;
    if (shared > std::max(48u << 10, shared_limits[(void*)kernel])) return INVALID_VALUE;
    const std::string arguments((char*)extra[1], *(size_t*)extra[3]);
    if (!stream->capture) note("launch");
    return stream->add([=] {
        if (kernel(x, y, z, threads, shared, arguments.data(), arguments.size())) abort();
    });
}

API cuStreamBeginCapture_v2(Stream* stream, int) { NEEDS_CONTEXT; return stream->capture = new Graph, SUCCESS; }
API cuStreamEndCapture(Stream* stream, Graph** graph) { NEEDS_CONTEXT; return *graph = stream->capture, stream->capture = nullptr, SUCCESS; }
API cuGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }
API cuGraphExecDestroy(Graph* graph) { return delete graph, SUCCESS; }

API cuGraphInstantiateWithFlags(Graph** ready, Graph* graph, unsigned long long) {
    NEEDS_CONTEXT;
    return getenv("STAND_IN_NO_GRAPHS") ? NOT_SUPPORTED : (*ready = new Graph(*graph), SUCCESS);
}

API cuGraphLaunch(Graph* graph, Stream* stream) {
    NEEDS_CONTEXT;
    note("replay");
    for (const Work& work : *graph) stream->add(work);
    return SUCCESS;
}

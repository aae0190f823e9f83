// A stand-in for libcuda that runs the kernels' own source on the processor, one block at a time.
//
// It checks the host code and the kernels' arithmetic and indices where there is no card. Memory starts as
// NaN and ends at a page that faults. It cannot show races between blocks or kernels, or what the real
// instructions do. Build it with -D__CUDA_ARCH__=750, 800 or 900.

#include <dlfcn.h>
#include <malloc.h>
#include <stdio.h>
#include <sys/mman.h>

#include <map>
#include <mutex>

#include "threads.h"

using Work = std::function<void()>;
using Graph = std::vector<Work>;
using Address = unsigned char*;

namespace {

enum Status { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, NOT_FOUND = 500 };

constexpr size_t MEMORY = size_t(8) << 30, PAGE = 4096;
constexpr int MULTIPROCESSORS = 12, SHARED_BYTES = 1024 * (__CUDA_ARCH__ == 750 ? 64 : __CUDA_ARCH__ == 800 ? 99 : 227);

struct Stream {
    Graph* recording;
};

// Larger than any kernel's struct.
struct Parameters {
    long words[200];
};

struct Function {
    // A small struct travels in two registers and a larger one on the stack; this call fills both.
    void (*entry)(long, long, Parameters);
    unsigned most_shared_bytes;
};

struct Configuration {
    dim3 grid, block;
    unsigned shared_bytes;
    Stream* stream;
};

std::recursive_mutex lock;
std::map<Address, size_t> sizes;
size_t used;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

Status allocate(Address* address, size_t bytes) {
    std::lock_guard held(lock);
    if (bytes > MEMORY - used) return OUT_OF_MEMORY;
    bytes = round_up(bytes, 16);
    auto start = (Address)mmap(nullptr, round_up(bytes, PAGE) + PAGE, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return OUT_OF_MEMORY;
    mprotect(start + round_up(bytes, PAGE), PAGE, PROT_NONE);
    *address = (Address)memset(start + round_up(bytes, PAGE) - bytes, 0xff, bytes);
    used += sizes[*address] = bytes;
    return SUCCESS;
}

Status release(Address address) {
    std::lock_guard held(lock);
    auto size = sizes.extract(address);
    if (!size) return INVALID_VALUE;
    used -= size.mapped();
    munmap(address + size.mapped() - round_up(size.mapped(), PAGE), round_up(size.mapped(), PAGE) + PAGE);
    return SUCCESS;
}

Status submit(Stream* stream, Work work) {
    std::lock_guard held(lock);
    stream->recording ? stream->recording->push_back(work) : work();
    return SUCCESS;
}

void run_grid(const Configuration& launch, const Function& function, const Parameters& parameters) {
    gridDim = launch.grid, blockDim = launch.block;
    if (allocate(&dynamic_shared, launch.shared_bytes) != SUCCESS) abort();
    for (unsigned z = 0; z < gridDim.z; z++) {
        for (unsigned y = 0; y < gridDim.y; y++) {
            for (unsigned x = 0; x < gridDim.x;) {
                blockIdx = {x, y, z};
                x += run_block([&] { function.entry(parameters.words[0], parameters.words[1], parameters); });
            }
        }
    }
    release(dynamic_shared);
}

}  // namespace

#define CALL extern "C" Status
#define SUCCEEDS(name) \
    CALL name() { return SUCCESS; }

SUCCEEDS(cuInit)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuCtxPushCurrent_v2)
SUCCEEDS(cuCtxPopCurrent_v2)
SUCCEEDS(cuModuleLoadData)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(cuStreamWaitEvent)
SUCCEEDS(cuMemHostRegister_v2)
SUCCEEDS(cuMemHostUnregister)
SUCCEEDS(cuEventCreate)
SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuEventQuery)
SUCCEEDS(cuEventSynchronize)
SUCCEEDS(cuEventElapsedTime)

CALL cuDriverGetVersion(int* version) { return *version = 12090, SUCCESS; }
CALL cuGetErrorString(Status, const char** text) { return *text = "refused by the emulator", SUCCESS; }
CALL cuDeviceGet(int* card, int ordinal) { return *card = 0, ordinal == 0 ? SUCCESS : INVALID_VALUE; }
CALL cuDeviceGetName(char* name, int length) { return snprintf(name, length, "Emulated card"), SUCCESS; }

CALL cuDeviceGetCount(int* count) { return *count = 1, SUCCESS; }
CALL cuDeviceGetPCIBusId(char* address, int length) { return snprintf(address, length, "0000:ff:00.0"), SUCCESS; }
CALL cuDeviceGetUuid(char* uuid) { return memset(uuid, 1, 16), SUCCESS; }
CALL cuDeviceTotalMem_v2(size_t* total) { return *total = MEMORY, SUCCESS; }

CALL cuDeviceGetAttribute(int* value, int which) {
    *value = which == 16   ? MULTIPROCESSORS
             : which == 75 ? __CUDA_ARCH__ / 100
             : which == 76 ? __CUDA_ARCH__ / 10 % 10
                           : 0;
    return SUCCESS;
}

CALL cuModuleGetFunction(Function** function, void*, const char* name) {
    static std::map<void*, Function> functions;
    std::lock_guard held(lock);
    Dl_info self;
    dladdr((void*)cuModuleGetFunction, &self);
    void* entry = dlsym(dlopen(self.dli_fname, RTLD_NOW), name);
    *function = &functions[entry];
    (*function)->entry = (decltype(Function::entry))entry;
    return entry ? SUCCESS : NOT_FOUND;
}

CALL cuFuncSetAttribute(Function* function, int which, int value) {
    if (which == 8) function->most_shared_bytes = value;
    return value <= SHARED_BYTES ? SUCCESS : INVALID_VALUE;
}

CALL cuMemGetInfo_v2(size_t* free, size_t* total) { return *free = MEMORY - used, *total = MEMORY, SUCCESS; }

// Under the name libdxcore.so, this library also stands in for Windows, which grants EMULATED_BUDGET bytes.
struct Opening {
    unsigned char luid[8];
    unsigned adapter;
};
struct Query {
    void* process;
    unsigned adapter, segment_group;
    unsigned long long budget, usage;
};
CALL cuDeviceGetLuid(char* luid, unsigned* nodes) { return memset(luid, 7, 8), *nodes = 1, SUCCESS; }
CALL D3DKMTOpenAdapterFromLuid(Opening* opening) { return opening->adapter = 9, Status(opening->luid[7] != 7); }
CALL D3DKMTCloseAdapter(unsigned* adapter) { return Status(*adapter != 9); }
CALL D3DKMTQueryVideoMemoryInfo(Query* query) {
    query->budget = atoll(getenv("EMULATED_BUDGET")), query->usage = used;
    return Status(query->process || query->adapter != 9 || query->segment_group);
}

CALL cuMemAlloc_v2(Address* address, size_t bytes) { return allocate(address, bytes); }
CALL cuMemFree_v2(Address address) { return release(address); }
CALL cuMemHostAlloc(Address* address, size_t bytes) { return allocate(address, bytes); }
CALL cuMemHostGetDevicePointer_v2(Address* address, Address host) { return *address = host, SUCCESS; }
CALL cuMemFreeHost(Address address) { return release(address); }

CALL cuMemsetD8Async(Address to, unsigned char byte, size_t bytes, Stream* stream) {
    return submit(stream, [=] { memset(to, byte, bytes); });
}

CALL cuMemcpyAsync(Address to, Address from, size_t bytes, Stream* stream) {
    return submit(stream, [=] { memcpy(to, from, bytes); });
}

CALL cuStreamCreate(Stream** stream) { return *stream = new Stream{}, SUCCESS; }
CALL cuStreamDestroy_v2(Stream* stream) { return delete stream, SUCCESS; }
CALL cuStreamBeginCapture_v2(Stream* stream) { return stream->recording = new Graph, SUCCESS; }
CALL cuStreamEndCapture(Stream* stream, Graph** graph) { return *graph = stream->recording, *stream = {}, SUCCESS; }
CALL cuGraphInstantiateWithFlags(Graph** replay, Graph* graph) { return *replay = new Graph(*graph), SUCCESS; }
CALL cuGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }
CALL cuGraphExecDestroy(Graph* replay) { return delete replay, SUCCESS; }

CALL cuGraphLaunch(Graph* replay, Stream* stream) {
    for (const Work& work : *replay) submit(stream, work);
    return SUCCESS;
}

CALL cuLaunchKernelEx(const Configuration* launch, const Function* function, const void** arguments) {
    bool whole_warps = launch->block.x % 32 == 0 && launch->block.x - 1 < 1024;
    bool grid_fits = launch->grid.x - 1 < 1u << 31 && launch->grid.y - 1 < 65535 && launch->grid.z - 1 < 65535;
    if (!whole_warps || !grid_fits || launch->shared_bytes > function->most_shared_bytes) return INVALID_VALUE;
    // The back end keeps each kernel's struct in a heap block of its own.
    Parameters parameters = {};
    memcpy(&parameters, *arguments, min(sizeof parameters, malloc_usable_size((void*)*arguments)));
    return submit(launch->stream, [=, launch = *launch] { run_grid(launch, *function, parameters); });
}

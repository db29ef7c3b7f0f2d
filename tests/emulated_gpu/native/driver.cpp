// The calls of NVRTC and of CUDA's driver that generated kernels need. A "cubin" is a shared library for the CPU.
//
// Kernels are compiled with ThreadSanitizer's instrumentation, but linked against the hooks below and not against its
// runtime. So a launch knows each byte that it read and wrote, and races between kernels are found exactly.
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <regex>
#include <sstream>

#include "streams.h"

namespace {

enum Status { SUCCESS = 0, INVALID_VALUE = 1, NVRTC_COMPILATION = 6, INVALID_IMAGE = 200, NOT_FOUND = 500, ASSERT = 710 };

struct Program { std::string source, log, image; };
using Launcher = void(unsigned blocks, unsigned threads, void **parameters);

std::string content_of(const std::string &path) { return (std::stringstream() << std::ifstream(path).rdbuf()).str(); }

// Which bytes of one allocation the running kernel has read, and written.
struct Footprint { const char *start, *end; std::vector<char> bytes[2]; };

std::mutex launching;
std::vector<Footprint> footprints;
Run image;  // of the running kernel's library, whose variables and stacks are no device memory

void touch(const char *address, size_t size, bool writes) {
    if (image.first <= address && address < image.second) return;
    for (Footprint &known : footprints)
        if (known.start <= address && address < known.end) {
            known.bytes[writes].resize(known.end - known.start);
            memset(&known.bytes[writes][address - known.start], 1, std::min<size_t>(size, known.end - address));
            return;
        }
    if (auto [start, end] = allocation_at(address); start) {
        footprints.push_back({start, end});
        touch(address, size, writes);
    }
}

Runs runs_of(const char *start, const std::vector<char> &bytes) {
    Runs runs;
    for (auto to = bytes.begin(), from = to; (from = std::find(to, bytes.end(), 1)) != bytes.end();) {
        to = std::find(from, bytes.end(), 0);
        runs.push_back({start + (from - bytes.begin()), start + (to - bytes.begin())});
    }
    return runs;
}

}  // namespace

extern "C" {

#define HOOKS(size)                                                                  \
    void __tsan_read##size(const char *address) { touch(address, size, false); }     \
    void __tsan_write##size(const char *address) { touch(address, size, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(const char *address, size_t size) { touch(address, size, false); }
void __tsan_write_range(const char *address, size_t size) { touch(address, size, true); }
void __tsan_func_entry(void *) {}
void __tsan_func_exit() {}
void __tsan_init() {}

int nvrtcVersion(int *major, int *minor) { return *major = 13, *minor = 0, SUCCESS; }

int nvrtcCreateProgram(Program **program, const char *source, const char *, int, char **, char **) {
    return *program = new Program{source}, SUCCESS;
}

int nvrtcCompileProgram(Program *program, int, char **) {
    std::string folder = std::filesystem::temp_directory_path() / "kernel-XXXXXX";
    if (!mkdtemp(folder.data())) return NVRTC_COMPILATION;
    {
        std::ofstream file(folder + "/kernel.cpp");
        file << "#include \"" KERNEL_HEADER "\"\n" << program->source << "\n";
        static const std::regex kernel(R"(__global__ void (?:__launch_bounds__\([^)]*\)\s+)?(\w+)\()");
        for (std::sregex_iterator at(program->source.begin(), program->source.end(), kernel), end; at != end; at++)
            file << "LAUNCHER(" << (*at)[1] << ")\n";
    }
    const int failed = system(("cd '" + folder + "' && " COMPILER " -std=c++20 -O1 -w -fPIC -ffp-contract=off "
                               "-fno-gnu-unique -fsanitize=thread -c kernel.cpp 2>log && "
                               COMPILER " -shared -Wl,-Bsymbolic kernel.o -o kernel.so 2>log").c_str());
    program->log = content_of(folder + "/log"), program->image = content_of(folder + "/kernel.so");
    std::filesystem::remove_all(folder);
    return failed ? NVRTC_COMPILATION : SUCCESS;
}

int nvrtcGetProgramLogSize(Program *program, size_t *size) { return *size = program->log.size() + 1, SUCCESS; }
int nvrtcGetProgramLog(Program *program, char *log) { return strcpy(log, program->log.c_str()), SUCCESS; }
int nvrtcGetCUBINSize(Program *program, size_t *size) { return *size = program->image.size(), SUCCESS; }
int nvrtcGetCUBIN(Program *program, char *to) { return program->image.copy(to, program->image.size()), SUCCESS; }
int nvrtcDestroyProgram(Program **program) { return delete *program, SUCCESS; }

int cuModuleLoadData(void **module, const Elf64_Ehdr *header) {
    // The file stays open, or the loader would take the next one of that name for this one.
    const int file = memfd_create("kernel", MFD_CLOEXEC);
    if (write(file, header, header->e_shoff + header->e_shnum * header->e_shentsize) < 0) return INVALID_IMAGE;
    *module = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
    return *module ? SUCCESS : INVALID_IMAGE;
}

int cuModuleGetFunction(void **function, void *module, const char *name) {
    *function = dlsym(module, ("launch_" + std::string(name)).c_str());
    return *function ? SUCCESS : NOT_FOUND;
}

int cuLaunchKernel(Launcher *launch, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                   unsigned threads_y, unsigned threads_z, unsigned, void *stream, void **parameters, void **) {
    if (device_asserted) return ASSERT;
    const bool flat = blocks_y * blocks_z * threads_y * threads_z == 1;  // no generated kernel needs more
    if (!flat || !blocks || blocks >> 31 || !threads || threads > 1024) return INVALID_VALUE;
    const int callers_stream = std::exchange(*current_stream(), (intptr_t)stream);
    catch_up();
    std::vector<Footprint> found;
    {
        std::lock_guard held(launching);
        dl_find_object library;
        _dl_find_object((void *)launch, &library);
        image = {(char *)library.dlfo_map_start, (char *)library.dlfo_map_end};
        launch(blocks, threads, parameters);
        found.swap(footprints);
    }
    for (const Footprint &footprint : found)
        for (bool writes : {false, true})
            if (Runs runs = runs_of(footprint.start, footprint.bytes[writes]); !runs.empty())
                used({{runs.front().first, runs.back().second}, [runs] { return runs; }, writes, "a generated kernel"});
    *current_stream() = callers_stream;
    return SUCCESS;
}

int cuGetErrorString(int status, const char **text) {
    static const std::map<int, const char *> texts = {
        {INVALID_VALUE, "invalid argument"}, {INVALID_IMAGE, "device kernel image is invalid"},
        {NOT_FOUND, "named symbol not found"}, {ASSERT, "device-side assert triggered"},
    };
    return *text = texts.at(status), SUCCESS;
}

}

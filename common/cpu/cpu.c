// Opens the CPU back end, and manages its private memory.
#include "common/cpu/cpu.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "common/base/number.h"
#include "common/cpu/host.h"
#include "common/cpu/state.h"

static const struct {
    const char *name;
    void (*install)(struct backend *);
} levels[CPU_LEVELS] = {
    [CPU_BASELINE] = {"CPU", cpu_install_baseline},
#ifdef __x86_64__
    [CPU_AVX2] = {"CPU (AVX2)", cpu_install_avx2},
    [CPU_AVX512] = {"CPU (AVX-512)", cpu_install_avx512},
#endif
};

enum cpu_level cpu_best_level(void) {
#ifdef __x86_64__
    // Every processor with these two has F16C as well.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") ? CPU_AVX512
                                                                                       : CPU_AVX2;
#endif
    return CPU_BASELINE;
}

static void close_backend(struct backend *backend) {
    struct cpu *cpu = cpu_of(backend);
    cpu_group_free(cpu->group);
    pool_free(cpu->pool);
    free(cpu);
}

static bool finish(struct backend *backend, struct error *error) {
    (void)backend, (void)error;
    return true;
}

static void ignore_event(struct backend *backend, enum lane lane, int event) {
    (void)backend, (void)lane, (void)event;
}

// A copy, or with no source a fill with zeros.
struct transfer {
    char *to;
    const char *from;
};

static void transfer_task(const struct task *task) {
    const struct transfer *transfer = task->arguments;
    if (transfer->from)
        memcpy(transfer->to + task->first, transfer->from + task->first, task->end - task->first);
    else
        memset(transfer->to + task->first, 0, task->end - task->first);
}

static void copy(struct backend *backend, enum lane lane, void *to, const void *from,
                 int64_t bytes) {
    (void)lane;
    if (to != from)
        pool_run(cpu_of(backend)->pool, transfer_task, &(struct transfer){to, from}, bytes, MIB);
}

static void zero(struct backend *backend, void *to, int64_t bytes) {
    pool_run(cpu_of(backend)->pool, transfer_task, &(struct transfer){to, NULL}, bytes, MIB);
}

static bool download(struct backend *backend, void *to, const void *from, int64_t bytes,
                     struct error *error) {
    (void)backend, (void)error;
    if (bytes)
        memcpy(to, from, bytes);
    return true;
}

static void *allocate(struct backend *backend, int64_t bytes, enum place place,
                      struct error *error) {
    (void)place;
    bool large = bytes >= REGION_ALIGNMENT;
    void *memory = NULL;
    if ((large && bytes > host_memory_bytes()) ||
        posix_memalign(&memory, large ? REGION_ALIGNMENT : 256, larger(bytes, 1)) != 0) {
        error_set(error, "cannot allocate %lld MiB: the host is out of memory",
                  (long long)divide_up(bytes, MIB));
        error_hint(error, "use a smaller model or batch, or give the job more memory");
        return NULL;
    }
    if (large)
        madvise(memory, bytes, MADV_HUGEPAGE);
    zero(backend, memory, bytes); // takes the pages now, and not in the middle of a job
    return memory;
}

static void deallocate(struct backend *backend, void *memory, enum place place) {
    (void)backend, (void)place;
    free(memory);
}

struct backend *cpu_open_level(const struct backend_options *options, enum cpu_level level,
                               struct error *error) {
    INVARIANT(level <= cpu_best_level());
    struct pool *pool = pool_create(options, error);
    if (!pool)
        return NULL;
    struct cpu *cpu = NEW(struct cpu, 1);
    cpu->options = *options;
    cpu->pool = pool;
    cpu->backend = (struct backend){.kind = DEVICE_CPU,
                                    .dtype = options->dtype,
                                    .close = close_backend,
                                    .finish = finish,
                                    .record = ignore_event,
                                    .await = ignore_event,
                                    .allocate = allocate,
                                    .deallocate = deallocate,
                                    .copy = copy,
                                    .zero = zero,
                                    .download = download};
    cpu_install_regions(&cpu->backend);
    cpu_install_group(&cpu->backend);
    levels[level].install(&cpu->backend);
    return &cpu->backend;
}

static struct backend *open_backend(const struct backend_options *options, struct error *error) {
    return cpu_open_level(options, options->portable ? CPU_BASELINE : cpu_best_level(), error);
}

static bool count_devices(int *count, struct error *error) {
    (void)error;
    *count = 1;
    return true;
}

static bool describe_device(int device, struct device_info *info, struct error *error) {
    (void)device, (void)error;
    info->bytes = host_memory_bytes();
    snprintf(info->name, sizeof info->name, "%s", levels[cpu_best_level()].name);
    return true;
}

const struct backend_provider baton_cpu = {count_devices, describe_device, open_backend};

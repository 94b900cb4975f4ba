// A back end under test, with memory that shows its mistakes: what an operation has yet to write
// holds NaN, and so do the guard bytes round every array, which are checked after each case.
#pragma once

#include "common/backend/backend.h"
#include "common/base/memory.h"
#include "common/base/number.h"
#include "tests/support/support.h"

struct result {
    const char *name;
    float *values;
    int64_t count;
    double tolerance;
};

struct rig {
    struct backend *backend;
    enum dtype dtype;
    const char *name; // of the back end and its options
    char label[256];  // the name, and the case in hand

    char *arena;
    int64_t used, alignment;
    uint64_t arrays_drawn;
    ARRAY(char *) guards;
    ARRAY(struct result) results;
};

// Skips the test when the host has no such device.
void require_device(enum device_kind kind);

// Takes ownership of `backend`.
struct rig *rig_open(struct backend *backend, const char *name);
void rig_close(struct rig *rig);

// Ends a case: waits for the device, checks the guards, and frees the arrays but not the results.
void rig_clear(struct rig *rig);
// Names the case in hand, for messages.
void rig_label(struct rig *rig, const char *format, ...) PRINTF_LIKE(2);

// Device arrays that last until the case ends. The nth random one is the same in every rig.
void *rig_garbage(struct rig *rig, enum dtype dtype, int64_t count);
void *rig_upload(struct rig *rig, const void *data, int64_t bytes);
void *rig_random(struct rig *rig, enum dtype dtype, int64_t count, float deviation);

// Host arrays, which the caller frees.
void *rig_noise(struct rig *rig, enum dtype dtype, int64_t count, float deviation);
void *rig_download(struct rig *rig, const void *from, int64_t bytes);
float *rig_floats(struct rig *rig, const void *from, enum dtype dtype, int64_t count);

// The tolerance for a result that has been rounded to `dtype` about so many times, besides the
// noise of fp32 sums. It is relative to an element's size plus the typical size of the others.
double roundings(enum dtype dtype, double times);
#define EXACTLY 0.0

// Records an output of the case, unless it is NULL.
void rig_result(struct rig *rig, const char *name, const void *from, enum dtype dtype,
                int64_t count, double tolerance);

// Expects two device arrays to have the same bits.
void expect_same(struct rig *rig, const char *what, const void *actual, const void *expected,
                 int64_t bytes);

static inline void *skip_elements(const void *data, enum dtype dtype, int64_t count) {
    return (char *)data + count * dtype_bytes(dtype);
}

// A list of cases, each a struct that `run` is given.
struct cases {
    void (*run)(struct rig *, const void *parameters);
    const void *list;
    size_t count, size;
};
#define CASES(run, list) ((struct cases){(run), (list), COUNT_OF(list), sizeof((list)[0])})

// Runs the cases in every dtype and with every choice of kernels, and compares the results: the
// CPU's with the definitions in reference.c, and CUDA's with the CPU's. Each must also repeat its
// own bits, the CPU with another number of threads.
void check_cases(enum device_kind kind, struct cases cases);

// Calls `check` in every dtype and with every choice of kernels.
void check_each(enum device_kind kind, void (*check)(struct rig *));

// Defines cpu::name and cuda::name. The body is given `kind`.
#define ON_EACH_DEVICE(name)                 \
    static void name(enum device_kind kind); \
    Test(cpu, name) {                        \
        name(DEVICE_CPU);                    \
    }                                        \
    Test(cuda, name) {                       \
        require_device(DEVICE_CUDA);         \
        name(DEVICE_CUDA);                   \
    }                                        \
    static void name(enum device_kind kind)

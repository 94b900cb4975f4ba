// The rig, and the comparison of one back end with another.
#include "tests/ops/rig.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "common/base/random.h"
#include "common/cpu/cpu.h"
#include "tests/ops/reference.h"

#define ARENA_BYTES (2 * GIB)
enum { GUARD_BYTES = 256, POISON = 0xff }; // all ones is NaN in every dtype

void require_device(enum device_kind kind) {
    struct error error;
    struct device_info info;
    assert_ok(backend_probe(kind, EVERY_DEVICE, &info, &error));
    if (info.count == 0)
        cr_skip_test("this host has no GPU");
}

struct rig *rig_open(struct backend *backend, const char *name) {
    struct error error;
    struct rig *rig = NEW(struct rig, 1);
    *rig = (struct rig){.backend = backend, .dtype = backend->dtype, .alignment = 256};
    rig->name = formatted("%s %s", name, dtype_name(rig->dtype));
    // On the CPU any memory will do, and this kind costs only the pages that are used.
    rig->arena = backend->kind == DEVICE_CPU
                     ? aligned_alloc(256, ARENA_BYTES)
                     : backend->allocate(backend, ARENA_BYTES, PLACE_DEVICE, &error);
    cr_assert(rig->arena, "%s: no memory for the arrays", rig->name);
    rig_label(rig, "no case");
    return rig;
}

static void drop_results(struct rig *rig) {
    for (size_t i = 0; i < rig->results.count; i++)
        free(rig->results.items[i].values);
    ARRAY_FREE(&rig->results);
}

void rig_close(struct rig *rig) {
    rig_clear(rig);
    drop_results(rig);
    if (rig->backend->kind == DEVICE_CPU)
        free(rig->arena);
    else
        rig->backend->deallocate(rig->backend, rig->arena, PLACE_DEVICE);
    rig->backend->close(rig->backend);
    free(rig);
}

void rig_label(struct rig *rig, const char *format, ...) {
    int length = snprintf(rig->label, sizeof rig->label, "%s, ", rig->name);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(rig->label + length, sizeof rig->label - length, format, arguments);
    va_end(arguments);
}

// A failure of the device spoils all that follows, so it ends the test. (Criterion reports even an
// assertion that holds, at a cost, so conditions that are checked often come first.)
static void wait_for_device(struct rig *rig) {
    struct error error;
    if (!rig->backend->finish(rig->backend, &error))
        cr_assert_fail("%s: %s", rig->label, error.message);
}

void rig_clear(struct rig *rig) {
    unsigned char *seen = NEW(unsigned char, rig->guards.count *GUARD_BYTES);
    for (size_t i = 0; i < rig->guards.count; i++)
        rig->backend->copy(rig->backend, LANE_COMPUTE, seen + i * GUARD_BYTES, rig->guards.items[i],
                           GUARD_BYTES);
    wait_for_device(rig);
    for (size_t i = 0; i < rig->guards.count * GUARD_BYTES; i++) {
        if (seen[i] != POISON) {
            cr_expect_fail("%s: a write %s array %zu of the case", rig->label,
                           i / GUARD_BYTES % 2 ? "after" : "before", i / GUARD_BYTES / 2);
            break;
        }
    }
    free(seen);
    ARRAY_FREE(&rig->guards);
    rig->used = 0;
    rig->arrays_drawn = 0;
}

// With no `data`, the array is poisoned too.
static void *place(struct rig *rig, const void *data, int64_t bytes) {
    int64_t start = round_up(rig->used, 256) + rig->alignment % 256,
            total = bytes + 2 * GUARD_BYTES;
    rig->used = start + total;
    INVARIANT(rig->used <= ARENA_BYTES);
    char *block = rig->arena + start;
    char *image = rig->backend->kind == DEVICE_CPU ? block : memory_new(total, 1);
    memset(image, POISON, total);
    if (data)
        memcpy(image + GUARD_BYTES, data, bytes);
    if (image != block) {
        rig->backend->copy(rig->backend, LANE_COMPUTE, block, image, total);
        free(image);
    }
    ARRAY_PUSH(&rig->guards, block);
    ARRAY_PUSH(&rig->guards, block + GUARD_BYTES + bytes);
    return block + GUARD_BYTES;
}

void *rig_garbage(struct rig *rig, enum dtype dtype, int64_t count) {
    return place(rig, NULL, count * dtype_bytes(dtype));
}

void *rig_upload(struct rig *rig, const void *data, int64_t bytes) {
    return place(rig, data, bytes);
}

void *rig_noise(struct rig *rig, enum dtype dtype, int64_t count, float deviation) {
    enum { PERIOD = 262139 }; // a prime, so that no two rows are alike
    uint64_t key = random_bits(1, rig->arrays_drawn++);
    int64_t fresh = smaller(count, PERIOD);
    float *values = NEW(float, fresh);
    for (int64_t i = 0; i < fresh; i++)
        values[i] = deviation * random_bell(key, i);
    void *noise = memory_new(count, dtype_bytes(dtype));
    dtype_convert(noise, dtype, values, DTYPE_FP32, fresh);
    for (int64_t done = PERIOD; done < count; done += PERIOD)
        memcpy(skip_elements(noise, dtype, done), noise,
               smaller(PERIOD, count - done) * dtype_bytes(dtype));
    free(values);
    return noise;
}

void *rig_random(struct rig *rig, enum dtype dtype, int64_t count, float deviation) {
    void *noise = rig_noise(rig, dtype, count, deviation);
    void *array = rig_upload(rig, noise, count * dtype_bytes(dtype));
    free(noise);
    return array;
}

void *rig_download(struct rig *rig, const void *from, int64_t bytes) {
    void *to = memory_new(bytes, 1);
    rig->backend->copy(rig->backend, LANE_COMPUTE, to, from, bytes);
    wait_for_device(rig);
    return to;
}

float *rig_floats(struct rig *rig, const void *from, enum dtype dtype, int64_t count) {
    void *stored = rig_download(rig, from, count * dtype_bytes(dtype));
    if (dtype == DTYPE_FP32)
        return stored;
    float *values = NEW(float, count);
    dtype_convert(values, DTYPE_FP32, stored, dtype, count);
    free(stored);
    return values;
}

double roundings(enum dtype dtype, double times) {
    static const double half_unit[DTYPE_COUNT] = {0x1p-24, 0x1p-8, 0x1p-11};
    return times * half_unit[dtype] + 3e-5;
}

void rig_result(struct rig *rig, const char *name, const void *from, enum dtype dtype,
                int64_t count, double tolerance) {
    if (from)
        ARRAY_PUSH(&rig->results,
                   (struct result){name, rig_floats(rig, from, dtype, count), count, tolerance});
}

void expect_same(struct rig *rig, const char *what, const void *actual, const void *expected,
                 int64_t bytes) {
    char *a = rig_download(rig, actual, bytes), *b = rig_download(rig, expected, bytes);
    int64_t first = 0, different = 0;
    for (int64_t i = memcmp(a, b, bytes) ? bytes : 0; i-- > 0;)
        if (a[i] != b[i])
            first = i, different++;
    cr_expect(different == 0, "%s: %s differs in %lld of %lld bytes, from byte %lld", rig->label,
              what, (long long)different, (long long)bytes, (long long)first);
    free(a);
    free(b);
}

static double typical_size(const float *values, int64_t count) {
    double squares = 0;
    for (int64_t i = 0; i < count; i++)
        squares += isfinite(values[i]) ? (double)values[i] * values[i] : 0;
    return sqrt(squares / (double)larger(count, 1));
}

// NaN is expected where, and only where, the oracle has left the poison.
static void compare(const char *label, const char *oracle, const struct result *actual,
                    const struct result *expected, double tolerance) {
    enum { NEIGHBOURS = 64 };
    if (memcmp(actual->values, expected->values, expected->count * sizeof(float)) == 0)
        return;
    double overall = typical_size(expected->values, expected->count), nearby = 0, worst = 0;
    int64_t where = 0, wrong = 0;
    for (int64_t i = 0; i < expected->count; i++) {
        if (i % NEIGHBOURS == 0)
            nearby = typical_size(expected->values + i, smaller(NEIGHBOURS, expected->count - i));
        double a = actual->values[i], b = expected->values[i];
        if (a == b || (isnan(a) && isnan(b)))
            continue;
        double error = fabs(a - b) / (fabs(b) + (nearby > overall ? nearby : overall));
        error = isnan(error) ? INFINITY : error;
        wrong += error > tolerance;
        if (error > worst)
            worst = error, where = i;
    }
    cr_expect(wrong == 0,
              "%s: %s[%lld] is %.9g, and %s has %.9g: error %.3g, tolerance %.3g; "
              "%lld of %lld are wrong",
              label, expected->name, (long long)where, actual->values[where], oracle,
              expected->values[where], worst, tolerance, (long long)wrong,
              (long long)expected->count);
}

static struct backend *opened(struct backend *backend, const struct error *error) {
    cr_assert(backend, "%s", error->message);
    return backend;
}

static struct rig *open_cpu(enum dtype dtype, enum cpu_level level, int threads) {
    static const char *const names[CPU_LEVELS] = {"baseline", "AVX2", "AVX-512"};
    struct error error;
    struct backend_options options = {.dtype = dtype, .threads = threads};
    INVARIANT(level < CPU_LEVELS);
    return rig_open(opened(cpu_open_level(&options, level, &error), &error), names[level]);
}

// A device's choices of kernels are numbered from 0, which is the portable one.
static int choice_count(enum device_kind kind) {
    return kind == DEVICE_CPU ? (int)cpu_best_level() + 1 : 2;
}

static struct rig *open_choice(enum device_kind kind, enum dtype dtype, int choice) {
    if (kind == DEVICE_CPU)
        return open_cpu(dtype, (enum cpu_level)choice, 1);
    struct error error;
    struct backend_options options = {.kind = kind, .dtype = dtype, .portable = choice == 0};
    return rig_open(opened(backend_open(&options, &error), &error),
                    options.portable ? "portable CUDA" : "tuned CUDA");
}

static enum dtype first_dtype(enum device_kind kind) {
    return kind == DEVICE_CPU ? DTYPE_FP32 : DTYPE_BF16;
}

void check_each(enum device_kind kind, void (*check)(struct rig *)) {
    for (enum dtype dtype = first_dtype(kind); dtype < DTYPE_COUNT; dtype++) {
        for (int choice = 0; choice < choice_count(kind); choice++) {
            struct rig *rig = open_choice(kind, dtype, choice);
            check(rig);
            rig_close(rig);
        }
    }
}

// Every other case has its arrays aligned no better than the contract promises.
static void run_case(struct rig *rig, struct cases cases, size_t index) {
    rig->alignment = index % 2 ? 16 : 256;
    cases.run(rig, (const char *)cases.list + index * cases.size);
    rig_clear(rig);
}

static void check_case(struct rig *subject, struct rig *again, const struct rig *oracle,
                       struct cases cases, size_t index) {
    size_t count = oracle->results.count;
    run_case(subject, cases, index);
    run_case(again, cases, index);
    const struct result *first = subject->results.items;
    const struct result *second = again->results.items + again->results.count - count;
    const char *label = formatted("case %zu: %s", index, subject->label);
    for (size_t i = 0; i < count; i++) {
        const struct result *expected = &oracle->results.items[i];
        compare(label, oracle->name, &first[i], expected, expected->tolerance);
        compare(label, "the first run", &second[i], &first[i], EXACTLY);
    }
    drop_results(subject);
    drop_results(again);
}

void check_cases(enum device_kind kind, struct cases cases) {
    bool on_cpu = kind == DEVICE_CPU;
    int choices = choice_count(kind);
    for (enum dtype dtype = first_dtype(kind); dtype < DTYPE_COUNT; dtype++) {
        struct rig *oracle = on_cpu ? rig_open(reference_open(dtype), "the definition in")
                                    : open_cpu(dtype, cpu_best_level(), 8);
        struct rig *subjects[CPU_LEVELS], *again[CPU_LEVELS];
        for (int i = 0; i < choices; i++) {
            subjects[i] = open_choice(kind, dtype, i);
            again[i] = on_cpu ? open_cpu(dtype, (enum cpu_level)i, 3) : subjects[i];
        }
        for (size_t index = 0; index < cases.count; index++) {
            run_case(oracle, cases, index);
            cr_expect(oracle->results.count > 0, "%s: the case has no result", oracle->label);
            for (int i = 0; i < choices; i++)
                check_case(subjects[i], again[i], oracle, cases, index);
            drop_results(oracle);
        }
        for (int i = 0; i < choices; i++) {
            if (again[i] != subjects[i])
                rig_close(again[i]);
            rig_close(subjects[i]);
        }
        rig_close(oracle);
    }
}

// Regions: shared memory that is mapped for the length of a lease.
//
// To drop a mapping and fault its pages in again costs far more than to change their protection.
// So an unmapped region is only parked: it stays where it was, with no access allowed, until it is
// mapped there again, or closed, or something else needs the addresses.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/number.h"
#include "common/cpu/host.h"
#include "common/cpu/state.h"

enum { RESERVATION_FLAGS = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE };

struct region {
    int descriptor;
    int64_t bytes;
};

static void forget_parked(struct cpu *cpu, size_t index) {
    cpu->parked.items[index] = cpu->parked.items[--cpu->parked.count];
}

// Turns a parked mapping back into a bare reservation.
static void evict(struct cpu *cpu, size_t index) {
    struct parked_mapping parked = cpu->parked.items[index];
    INVARIANT(mmap(parked.address, parked.region->bytes, PROT_NONE, RESERVATION_FLAGS | MAP_FIXED,
                   -1, 0) != MAP_FAILED);
    forget_parked(cpu, index);
}

static void evict_range(struct cpu *cpu, const char *address, int64_t bytes) {
    for (size_t i = cpu->parked.count; i-- > 0;) {
        struct parked_mapping parked = cpu->parked.items[i];
        if (parked.address < address + bytes && address < parked.address + parked.region->bytes)
            evict(cpu, i);
    }
}

static void *reserve(struct backend *backend, int64_t bytes, struct error *error) {
    (void)backend;
    char *start = mmap(NULL, bytes + REGION_ALIGNMENT, PROT_NONE, RESERVATION_FLAGS, -1, 0);
    if (start == MAP_FAILED) {
        error_system(error, "cannot reserve %lld MiB of addresses", (long long)(bytes / MIB));
        error_hint(error, "raise the limit that `ulimit -v` shows");
        return NULL;
    }
    size_t before = -(uintptr_t)start % REGION_ALIGNMENT;
    if (before)
        munmap(start, before);
    munmap(start + before + bytes, REGION_ALIGNMENT - before);
    return start + before;
}

static void unreserve(struct backend *backend, void *address, int64_t bytes) {
    evict_range(cpu_of(backend), address, bytes);
    munmap(address, bytes);
}

static struct region *region_import(struct backend *backend, int64_t bytes, int descriptor,
                                    struct error *error) {
    (void)backend;
    struct stat status;
    if (fstat(descriptor, &status) == 0 && status.st_size != bytes) {
        error_set(error, "a shared region has %lld bytes, and %lld were expected",
                  (long long)status.st_size, (long long)bytes);
        return NULL;
    }
    struct region region = {fcntl(descriptor, F_DUPFD_CLOEXEC, 0), bytes};
    if (region.descriptor < 0) {
        error_system(error, "cannot keep the descriptor of a shared region");
        return NULL;
    }
    return memory_copy(&region, sizeof region);
}

static struct region *region_create(struct backend *backend, int64_t bytes, enum place place,
                                    int *descriptor, struct error *error) {
    (void)place;
    *descriptor = host_shared_create(bytes, error);
    if (*descriptor < 0)
        return NULL;
    struct region *region = region_import(backend, bytes, *descriptor, error);
    if (!region) {
        close(*descriptor);
        *descriptor = -1;
    }
    return region;
}

static bool region_map(struct backend *backend, struct region *region, void *address,
                       enum access access, struct error *error) {
    struct cpu *cpu = cpu_of(backend);
    int protection = access == ACCESS_WRITE ? PROT_READ | PROT_WRITE : PROT_READ;
    for (size_t i = 0; i < cpu->parked.count; i++) {
        if (cpu->parked.items[i].region == region && cpu->parked.items[i].address == address &&
            mprotect(address, region->bytes, protection) == 0) {
            forget_parked(cpu, i);
            return true;
        }
    }
    evict_range(cpu, address, region->bytes);
    if (mmap(address, region->bytes, protection, MAP_SHARED | MAP_FIXED, region->descriptor, 0) ==
        MAP_FAILED)
        return error_system(error, "cannot map a shared region of %lld MiB",
                            (long long)(region->bytes / MIB));
    madvise(address, region->bytes, MADV_HUGEPAGE); // a wish, which many hosts do not grant
    return true;
}

static void region_unmap(struct backend *backend, struct region *region, void *address) {
    INVARIANT(mprotect(address, region->bytes, PROT_NONE) == 0);
    ARRAY_PUSH(&cpu_of(backend)->parked, (struct parked_mapping){region, address});
}

static void region_close(struct backend *backend, struct region *region) {
    struct cpu *cpu = cpu_of(backend);
    for (size_t i = cpu->parked.count; i-- > 0;)
        if (cpu->parked.items[i].region == region)
            evict(cpu, i);
    close(region->descriptor);
    free(region);
}

void cpu_install_regions(struct backend *backend) {
    backend->reserve = reserve;
    backend->unreserve = unreserve;
    backend->region_create = region_create;
    backend->region_import = region_import;
    backend->region_map = region_map;
    backend->region_unmap = region_unmap;
    backend->region_close = region_close;
}

// Regions: shared memory that is mapped for the length of a lease.
//
// To drop a mapping and fault its pages in again costs far more than to move its page tables. So
// between leases a mapping is parked, at an address that nothing else knows.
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
    void *parking; // a reservation of the same size
    bool parked;
};

// Leaves no gap at `from` for another thread's allocation to fall into. Fails before Linux 5.13.
static bool move_mapping(void *to, void *from, int64_t bytes) {
    return mremap(from, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP, to) !=
           MAP_FAILED;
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
    (void)backend;
    munmap(address, bytes);
}

static struct region *region_import(struct backend *backend, int64_t bytes, int descriptor,
                                    struct error *error) {
    struct stat status;
    if (fstat(descriptor, &status) == 0 && status.st_size != bytes) {
        error_set(error, "a shared region has %lld bytes, and %lld were expected",
                  (long long)status.st_size, (long long)bytes);
        return NULL;
    }
    struct region region = {.bytes = bytes, .parking = reserve(backend, bytes, error)};
    if (!region.parking)
        return NULL;
    region.descriptor = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    if (region.descriptor < 0) {
        error_system(error, "cannot keep the descriptor of a shared region");
        unreserve(backend, region.parking, bytes);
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
    (void)backend;
    int protection = access == ACCESS_WRITE ? PROT_READ | PROT_WRITE : PROT_READ;
    bool moved = region->parked && move_mapping(address, region->parking, region->bytes);
    region->parked = false;
    if (moved && mprotect(address, region->bytes, protection) == 0)
        return true;
    if (mmap(address, region->bytes, protection, MAP_SHARED | MAP_FIXED, region->descriptor, 0) ==
        MAP_FAILED)
        return error_system(error, "cannot map a shared region of %lld MiB",
                            (long long)(region->bytes / MIB));
    madvise(address, region->bytes, MADV_HUGEPAGE); // a wish, which many hosts do not grant
    return true;
}

static void region_unmap(struct backend *backend, struct region *region, void *address) {
    (void)backend;
    region->parked = move_mapping(region->parking, address, region->bytes);
    INVARIANT(mmap(address, region->bytes, PROT_NONE, RESERVATION_FLAGS | MAP_FIXED, -1, 0) !=
              MAP_FAILED);
}

static void region_close(struct backend *backend, struct region *region) {
    unreserve(backend, region->parking, region->bytes);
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

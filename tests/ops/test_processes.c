// Regions and collectives, between real processes. Children are forked before anything in this
// process touches a GPU, and report through their exit status.
#include <glob.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/statvfs.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/file.h"
#include "common/base/random.h"
#include "tests/ops/rig.h"

enum { FAULTED = 42, CHILD_SECONDS = 100, FLOATS = 2 * REGION_ALIGNMENT / 4 };

// A child's assertion. Each function that uses it has an `error`.
#define REQUIRE(condition)                                                             \
    do {                                                                               \
        if (!(condition)) {                                                            \
            fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, error.message); \
            _exit(1);                                                                  \
        }                                                                              \
    } while (0)

// To probe would start the driver, which a child cannot inherit.
static void require_gpu_untouched(void) {
    if (!path_exists("/dev/nvidiactl"))
        cr_skip_test("this host has no GPU");
}

static pid_t start_child(void) {
    pid_t child = fork();
    INVARIANT(child >= 0);
    if (child == 0)
        alarm(CHILD_SECONDS);
    return child;
}

static int exit_status(pid_t child) {
    int status;
    INVARIANT(waitpid(child, &status, 0) == child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

static bool has_left_names(pid_t process) {
    glob_t names;
    int status = glob(formatted("/dev/shm/baton-%d-*", (int)process), 0, NULL, &names);
    globfree(&names);
    return status != GLOB_NOMATCH;
}

// Sends `descriptor`, or with -1 receives one.
static int pass_descriptor(int socket, int descriptor) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    struct cmsghdr *header = (struct cmsghdr *)control;
    *header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &descriptor, sizeof(int));
    if ((descriptor < 0 ? recvmsg(socket, &message, 0) : sendmsg(socket, &message, 0)) != 1)
        return -1;
    memcpy(&descriptor, CMSG_DATA(header), sizeof(int));
    return descriptor;
}

static void fill(struct backend *b, void *to, uint64_t key) {
    b->fill_random(b, &(struct fill_random){FLOATS, to, DTYPE_FP32, key, .scale = 1});
}

static bool holds(struct backend *b, const void *from, uint64_t key, struct error *error) {
    float *values = NEW(float, FLOATS);
    b->copy(b, LANE_COMPUTE, values, from, FLOATS * 4L);
    bool right = b->finish(b, error);
    for (int i = 0; i < FLOATS; i++)
        right = right && values[i] == random_bell(key, i);
    free(values);
    return right;
}

static void exit_faulted(int signal_number) {
    (void)signal_number;
    _exit(FAULTED);
}

// The one that changes the region comes last.
enum borrower { WRITES_READ_ONLY, READS_UNMAPPED, WRITES, BORROWERS };

static void borrow(enum device_kind kind, enum borrower borrower, int socket) {
    struct error error = {0};
    struct backend *b = backend_open(&(struct backend_options){kind, .dtype = DTYPE_BF16}, &error);
    REQUIRE(b);
    float *own = b->allocate(b, FLOATS * 4L, PLACE_DEVICE, &error);
    void *address = b->reserve(b, FLOATS * 4L, &error);
    int descriptor = pass_descriptor(socket, -1);
    REQUIRE(own && address && descriptor >= 0);
    struct region *region = b->region_import(b, FLOATS * 4L, descriptor, &error);
    REQUIRE(region && close(descriptor) == 0);

    // An earlier lease that could write gives a later one no right to.
    REQUIRE(b->region_map(b, region, address, ACCESS_WRITE, &error) &&
            holds(b, address, 1, &error));
    if (borrower == WRITES)
        fill(b, address, 2);
    REQUIRE(b->finish(b, &error));
    b->region_unmap(b, region, address);
    if (borrower != READS_UNMAPPED)
        REQUIRE(b->region_map(b, region, address, ACCESS_READ, &error) &&
                holds(b, address, borrower == WRITES ? 2 : 1, &error));

    signal(SIGSEGV, exit_faulted);
    if (borrower == WRITES_READ_ONLY)
        fill(b, address, 3);
    if (borrower == READS_UNMAPPED)
        b->blend(b, own, 0, address, 1, FLOATS);
    _exit(b->finish(b, &error) ? 0 : FAULTED);
}

static void check_regions(enum device_kind kind) {
    int sockets[2 * BORROWERS];
    pid_t children[2 * BORROWERS];
    for (int i = 0; i < 2 * BORROWERS; i++) {
        int pair[2];
        cr_assert(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
        children[i] = start_child();
        close(pair[children[i] == 0]);
        if (children[i] == 0)
            borrow(kind, i % BORROWERS, pair[0]);
        sockets[i] = pair[1];
    }
    struct error error = {0};
    struct backend *b = backend_open(&(struct backend_options){kind, .dtype = DTYPE_BF16}, &error);
    assert_ok(b);
    // Both regions take their turn at one address, inside a larger reservation.
    char *reserved = b->reserve(b, FLOATS * 8L, &error), *address;
    assert_ok(reserved);
    cr_expect((uintptr_t)reserved % REGION_ALIGNMENT == 0);
    address = reserved + REGION_ALIGNMENT;
    struct region *regions[2];
    for (enum place place = PLACE_DEVICE; place <= PLACE_HOST; place++) {
        int descriptor;
        assert_ok(regions[place] = b->region_create(b, FLOATS * 4L, place, &descriptor, &error));
        assert_ok(b->region_map(b, regions[place], address, ACCESS_WRITE, &error));
        fill(b, address, 1);
        assert_ok(b->finish(b, &error));
        for (int i = 0; i < BORROWERS; i++) {
            pass_descriptor(sockets[place * BORROWERS + i], descriptor);
            int status = exit_status(children[place * BORROWERS + i]);
            cr_expect(status == (i == WRITES ? 0 : FAULTED), "place %d, borrower %d: status %d",
                      place, i, status);
            cr_expect(holds(b, address, i == WRITES ? 2 : 1, &error), "place %d, borrower %d: %s",
                      place, i, error.message);
        }
        close(descriptor);
        fill(b, address, 10 + place);
        assert_ok(b->finish(b, &error));
        b->region_unmap(b, regions[place], address);
    }
    // Closing one region does not disturb the other that now has its address.
    assert_ok(b->region_map(b, regions[PLACE_DEVICE], address, ACCESS_READ, &error));
    b->region_close(b, regions[PLACE_HOST]);
    cr_expect(holds(b, address, 10 + PLACE_DEVICE, &error), "%s", error.message);
    cr_expect(!has_left_names(getpid()));
    b->region_unmap(b, regions[PLACE_DEVICE], address);
    b->unreserve(b, reserved, FLOATS * 8L);
    b->region_close(b, regions[PLACE_DEVICE]);
    b->close(b);
}

Test(cpu, regions) {
    check_regions(DEVICE_CPU);
}

Test(cuda, regions) {
    require_gpu_untouched();
    check_regions(DEVICE_CUDA);
}

Test(cpu, full_shared_memory) {
    struct statvfs space;
    if (statvfs("/dev/shm", &space) != 0 || space.f_blocks == 0)
        cr_skip_test("/dev/shm has no limit");
    struct error error;
    struct backend *b = backend_open(&(struct backend_options){0}, &error);
    assert_ok(b);
    int64_t bytes = round_up(2 * (int64_t)(space.f_blocks * space.f_frsize), REGION_ALIGNMENT);
    int descriptor;
    assert_refused(b->region_create(b, bytes, PLACE_DEVICE, &descriptor, &error), "/dev/shm");
    cr_expect(strstr(error.hint, "--shm-size"));
    cr_expect(!has_left_names(getpid()));
    b->close(b);
}

// Rank 0 sends the id down one pipe, and down the other a byte each time that it is kept waiting.
struct pipes {
    int id[2], waiting[2];
};

static void report_waiting(void *context) {
    INVARIANT(write(((struct pipes *)context)->waiting[1], "", 1) == 1);
}

static void run_collectives(struct backend *b, int rank, int ranks, int64_t count) {
    struct error error = {0};
    int64_t total = count * ranks;
    float *whole = b->allocate(b, total * 4 + 16, PLACE_DEVICE, &error);
    float *apart = b->allocate(b, total * 4 + 16, PLACE_DEVICE, &error);
    REQUIRE(whole && apart);
    float *values = NEW(float, total), *sums[2] = {NEW(float, total), NEW(float, total)};
    for (int64_t i = 0; i < total; i++)
        values[i] = random_bell(rank, i);
    for (int pass = 0; pass < 2; pass++) {
        b->copy(b, LANE_TRANSFER, whole, values, total * 4);
        b->reduce_scatter(b, whole, count);
        b->all_gather(b, LANE_TRANSFER, pass ? apart : whole, whole + rank * count, count * 4);
        b->copy(b, LANE_TRANSFER, sums[pass], pass ? apart : whole, total * 4);
        REQUIRE(b->finish(b, &error));
    }
    for (int64_t i = 0; i < total; i++) {
        float sum = 0;
        for (int other = 0; other < ranks; other++)
            sum += random_bell(other, i);
        REQUIRE(sums[0][i] == sums[1][i]);
        REQUIRE(b->kind == DEVICE_CPU ? sums[0][i] == sum : fabsf(sums[0][i] - sum) < 1e-5F);
    }
    b->deallocate(b, whole, PLACE_DEVICE);
    b->deallocate(b, apart, PLACE_DEVICE);
    free(values);
    free(sums[0]);
    free(sums[1]);
}

static void run_rank(enum device_kind kind, int rank, int ranks, struct pipes *pipes) {
    struct error error = {0};
    struct backend_options options = {kind, DTYPE_BF16, .shared_device = true, .context = pipes,
                                      .on_wait = rank == 0 ? report_waiting : NULL};
    struct backend *b = backend_open(&options, &error);
    REQUIRE(b);
    struct group_id id;
    REQUIRE(rank == 0 ? b->group_make_id(b, &id, &error)
                      : read(pipes->id[0], &id, sizeof id) == sizeof id);
    for (int other = 1; rank == 0 && other < ranks; other++)
        REQUIRE(write(pipes->id[1], &id, sizeof id) == sizeof id);
    if (rank == 1 && kind == DEVICE_CPU)
        REQUIRE(read(pipes->waiting[0], &(char){0}, 1) == 1);
    REQUIRE(b->group_join(b, &id, rank, ranks, &error));
    REQUIRE(!has_left_names(getpid()));
    run_collectives(b, rank, ranks, 0);
    run_collectives(b, rank, ranks, 8);
    if (ranks <= 3)
        run_collectives(b, rank, ranks, 600008); // several rounds of any buffer
    b->close(b);
    _exit(0);
}

static void check_group(enum device_kind kind, int ranks) {
    struct pipes pipes;
    cr_assert(pipe(pipes.id) == 0 && pipe(pipes.waiting) == 0);
    pid_t *children = NEW(pid_t, ranks);
    for (int rank = 0; rank < ranks; rank++) {
        children[rank] = start_child();
        if (children[rank] == 0)
            run_rank(kind, rank, ranks, &pipes);
    }
    bool failed = false;
    for (int rank = 0; rank < ranks; rank++) {
        if (failed) // the rest would wait for it for ever
            kill(children[rank], SIGKILL);
        int status = exit_status(children[rank]);
        cr_expect(status == 0, "rank %d of %d: status %d", rank, ranks, status);
        failed |= status != 0;
    }
    free(children);
}

Test(cpu, collectives) {
    for (int ranks = 1; ranks <= 3; ranks++)
        check_group(DEVICE_CPU, ranks);
    check_group(DEVICE_CPU, 20);
}

Test(cuda, collectives) {
    require_gpu_untouched();
    check_group(DEVICE_CUDA, 2);
    check_group(DEVICE_CUDA, 3);
}

Test(cpu, group_whose_maker_is_gone) {
    struct error error;
    struct group_id id;
    struct backend *maker = backend_open(&(struct backend_options){0}, &error);
    struct backend *late = backend_open(&(struct backend_options){0}, &error);
    assert_ok(maker && late && maker->group_make_id(maker, &id, &error));
    assert_refused(late->group_join(late, &id, 1, 65, &error), "at most 64 ranks");
    maker->close(maker);
    assert_refused(late->group_join(late, &id, 1, 2, &error), "is gone");
    late->close(late);
}

Test(cpu, probe) {
    struct error error;
    struct device_info info;
    assert_ok(backend_probe(DEVICE_CPU, EVERY_DEVICE, &info, &error));
    cr_expect(info.count == 1 && strstr(info.name, "CPU"));
    cr_expect(info.bytes > 0 && info.bytes <= sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
    if (path_exists("/dev/nvidiactl"))
        return;
    assert_ok(backend_probe(DEVICE_CUDA, EVERY_DEVICE, &info, &error));
    cr_expect(info.count == 0);
    assert_refused(backend_open(&(struct backend_options){.kind = DEVICE_CUDA}, &error),
                   "no NVIDIA");
}

// What the CUDA back end does when it is asked for too much, or loses a peer.
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/file.h"
#include "tests/ops/rig.h"

enum { SHARE_BYTES = 1 << 20, PEER_SECONDS = 100 };

Test(cuda, refusals) {
    require_device(DEVICE_CUDA);
    struct error error;
    struct backend_options options = {DEVICE_CUDA, .dtype = DTYPE_FP32};
    assert_refused(backend_open(&options, &error), "bf16 or fp16");
    options.dtype = DTYPE_BF16;
    options.device = 1000;
    assert_refused(backend_open(&options, &error), "GPU 1000");
    options.device = 0;
    struct backend *b = backend_open(&options, &error);
    assert_ok(b);

    int descriptor;
    assert_refused(b->allocate(b, 4096 * GIB, PLACE_DEVICE, &error), "out of memory");
    cr_expect(strstr(error.hint, "are free"));
    assert_refused(b->region_create(b, 1024 * GIB, PLACE_DEVICE, &descriptor, &error), "allocate");
    assert_ok(b->finish(b, &error));

    // Queued work fails later, and the first failure is the one that stays.
    b->norm(b, &(struct norm){.rows = 1, .width = 32768});
    b->norm(b, &(struct norm){.rows = 1, .width = 65536});
    assert_refused(b->finish(b, &error), "32768 wide");
    assert_refused(b->finish(b, &error), "32768 wide");
    b->close(b);
}

// Joins a group of two, and gathers once. Rank 0 sends the id down `pipe_ends`.
static struct backend *join_pair(int rank, const int pipe_ends[2], char **whole,
                                 struct error *error) {
    struct backend_options options = {DEVICE_CUDA, DTYPE_BF16, .shared_device = true};
    struct backend *b = backend_open(&options, error);
    struct group_id id;
    if (!b || (rank == 0 && !b->group_make_id(b, &id, error)))
        return NULL;
    INVARIANT((rank == 0 ? write(pipe_ends[1], &id, sizeof id)
                         : read(pipe_ends[0], &id, sizeof id)) == sizeof id);
    *whole = b->allocate(b, 2L * SHARE_BYTES, PLACE_DEVICE, error);
    if (!*whole || !b->group_join(b, &id, rank, 2, error))
        return NULL;
    b->all_gather(b, LANE_TRANSFER, *whole, *whole + (int64_t)rank * SHARE_BYTES, SHARE_BYTES);
    return b->finish(b, error) ? b : NULL;
}

// Returns rank 0, with a second gather queued that its peer will never make.
static struct backend *strand(pid_t *peer) {
    // To probe would start the driver, which a child cannot inherit.
    if (!path_exists("/dev/nvidiactl"))
        cr_skip_test("this host has no GPU");
    struct error error;
    int pipe_ends[2];
    char *whole;
    cr_assert(pipe(pipe_ends) == 0);
    *peer = fork();
    INVARIANT(*peer >= 0);
    if (*peer == 0) {
        alarm(PEER_SECONDS);
        if (join_pair(1, pipe_ends, &whole, &error))
            pause();
        _exit(1);
    }
    struct backend *b = join_pair(0, pipe_ends, &whole, &error);
    assert_ok(b);
    b->all_gather(b, LANE_TRANSFER, whole, whole, SHARE_BYTES);
    return b;
}

static void end_peer(pid_t peer) {
    kill(peer, SIGKILL);
    int status;
    cr_assert(waitpid(peer, &status, 0) == peer);
    cr_expect(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL, "the peer had already ended");
}

Test(cuda, dead_peer) {
    struct error error;
    pid_t peer;
    struct backend *b = strand(&peer);
    end_peer(peer);
    assert_refused(b->finish(b, &error), "the other ranks");
    b->close(b);
}

Test(cuda, silent_peer) {
    pid_t peer;
    struct backend *b = strand(&peer);
    b->close(b);
    end_peer(peer);
}

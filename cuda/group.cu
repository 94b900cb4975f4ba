// Collectives by NCCL, which is loaded only for a group of several ranks. The communicator never
// blocks: every wait for a peer is a loop here, which keeps reporting that this process is alive.
#include <dlfcn.h>
#include <nccl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "cuda/table.cuh"

#define NCCL_CALLS(CALL)         \
    CALL(ncclGetErrorString)     \
    CALL(ncclGetLastError)       \
    CALL(ncclGetUniqueId)        \
    CALL(ncclCommInitRankConfig) \
    CALL(ncclCommGetAsyncError)  \
    CALL(ncclCommFinalize)       \
    CALL(ncclCommAbort)          \
    CALL(ncclAllGather)          \
    CALL(ncclReduceScatter)

struct cuda_group {
#define NCCL_FIELD(name) decltype(&::name) name;
    NCCL_CALLS(NCCL_FIELD)
    ncclComm_t communicator; // NULL until joined
    int rank;
    bool broken;
};

static_assert(sizeof(ncclUniqueId) == sizeof(group_id));

namespace {

constexpr double FAREWELL_SECONDS = 2; // for peers to take what was sent to them

// NCCL reads its settings from the environment, once.
void configure(const cuda_context *context) {
    // A ring sums in one order.
    setenv("NCCL_ALGO", "Ring", 1);
    setenv("NCCL_NVLS_ENABLE", "0", 1);
    // In a graph it would register the buffers with its peers, but they are imported memory.
    setenv("NCCL_GRAPH_REGISTER", "0", 0);
    // It has no authentication, so it listens to this host alone if the job is on one.
    if (!context->options.networked)
        setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    setenv("NCCL_RAS_ENABLE", "0", 0);
    // It refuses two ranks on one device unless they seem to be on different hosts.
    if (context->options.shared_device) {
        char host[256] = "", identity[300];
        gethostname(host, sizeof host - 1);
        snprintf(identity, sizeof identity, "%s-%d", host, getpid());
        setenv("NCCL_HOSTID", identity, 1);
    }
}

cuda_group *load(cuda_context *context, error *error) {
    if (context->group)
        return context->group;
    configure(context);
    cuda_group group = {};
    // It is never unloaded: its threads may outlive a communicator.
    void *library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
#define NCCL_FIND(name) \
    &&(group.name = reinterpret_cast<decltype(group.name)>(dlsym(library, #name)))
    if (!(library NCCL_CALLS(NCCL_FIND))) {
        error_set(error, "cannot load NCCL, which several ranks need: %s", dlerror());
        error_hint(error, "install NCCL 2.14 or later, or add its folder to LD_LIBRARY_PATH");
        return nullptr;
    }
    return context->group = new cuda_group(group);
}

ncclResult_t state_of(const cuda_group *group) {
    ncclResult_t state = ncclSuccess;
    ncclResult_t status = group->ncclCommGetAsyncError(group->communicator, &state);
    return status == ncclSuccess ? state : status;
}

bool check(cuda_context *context, ncclResult_t status, const char *doing) {
    cuda_group *group = context->group;
    if (status == ncclSuccess || status == ncclInProgress)
        return true;
    group->broken = true;
    cuda_fail(context, "%s: NCCL: %s: %s", doing, group->ncclGetErrorString(status),
              group->ncclGetLastError(nullptr));
    return false;
}

// Waits until a call has been queued, which the first time includes connecting to the peers.
bool settle(cuda_context *context, ncclResult_t status, const char *doing) {
    for (poller wait(context); status == ncclInProgress; wait.pause())
        status = state_of(context->group);
    return check(context, status, doing);
}

bool has_peers(const cuda_context *context) {
    return context->group && context->group->communicator;
}

} // namespace

bool cuda_group_make_id(backend *base, group_id *id, error *error) {
    cuda_group *group = load(cuda_of(base), error);
    if (!group)
        return false;
    ncclUniqueId unique;
    ncclResult_t status = group->ncclGetUniqueId(&unique);
    if (status != ncclSuccess) {
        error_set(error, "NCCL cannot start a group: %s: %s", group->ncclGetErrorString(status),
                  group->ncclGetLastError(nullptr));
        return error_hint(error, "NCCL_SOCKET_IFNAME must name a network interface of this host");
    }
    memcpy(id, &unique, sizeof unique);
    return true;
}

bool cuda_group_join(backend *base, const group_id *id, int rank, int ranks, error *error) {
    cuda_context *context = cuda_of(base);
    INVARIANT(!has_peers(context));
    if (ranks == 1)
        return true;
    cuda_group *group = load(context, error);
    if (!group)
        return false;
    ncclUniqueId unique;
    memcpy(&unique, id, sizeof unique);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    group->rank = rank;
    const char *doing = "joining the other ranks";
    if (check(context,
              group->ncclCommInitRankConfig(&group->communicator, ranks, unique, rank, &config),
              doing) &&
        settle(context, ncclInProgress, doing))
        return true;
    *error = context->failure;
    return error_hint(error, "between hosts, set NCCL_SOCKET_IFNAME to the interface that joins "
                             "them; NCCL_DEBUG=WARN shows more");
}

void cuda_all_gather(backend *base, enum lane lane, void *whole, const void *share,
                     int64_t share_bytes) {
    cuda_context *context = cuda_of(base);
    cuda_group *group = context->group;
    if (!has_peers(context))
        cuda_copy(context, lane, whole, share, share_bytes);
    else if (!group->broken && share_bytes > 0)
        settle(context,
               group->ncclAllGather(share, whole, share_bytes, ncclChar, group->communicator,
                                    context->streams[lane]),
               "gathering from the other ranks");
}

void cuda_reduce_scatter(backend *base, float *whole, int64_t share_count) {
    cuda_context *context = cuda_of(base);
    cuda_group *group = context->group;
    if (has_peers(context) && !group->broken && share_count > 0)
        settle(context,
               group->ncclReduceScatter(whole, whole + group->rank * share_count, share_count,
                                        ncclFloat, ncclSum, group->communicator,
                                        context->streams[LANE_TRANSFER]),
               "summing over the ranks");
}

bool cuda_group_check(cuda_context *context) {
    return !has_peers(context) ||
           (!context->group->broken &&
            check(context, state_of(context->group), "exchanging with the other ranks"));
}

// Aborting also ends a collective that still waits for a peer.
void cuda_group_close(cuda_context *context) {
    cuda_group *group = context->group;
    if (has_peers(context)) {
        if (!group->broken && cudaStreamQuery(context->streams[LANE_TRANSFER]) == cudaSuccess) {
            group->ncclCommFinalize(group->communicator);
            poller wait(context);
            while (state_of(group) == ncclInProgress && wait.pause() < FAREWELL_SECONDS)
                continue;
        }
        group->ncclCommAbort(group->communicator);
    }
    delete group;
}

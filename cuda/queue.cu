// The two lanes: waiting for them, ordering them against each other, and graphs.
#include <unistd.h>

extern "C" {
#include "common/base/clock.h"
}
#include "cuda/table.cuh"

struct graph {
    cudaGraphExec_t executable;
};

poller::poller(const cuda_context *context)
    : options(context->options), start(clock_now()), reported(start) {
}

double poller::pause() {
    double now = clock_now(), waited = now - start;
    if (options.on_wait && now - reported >= 0.1) {
        options.on_wait(options.context);
        reported = now;
    }
    if (waited > 0.002)
        usleep(waited > 1 ? 1000 : 20);
    return waited;
}

bool cuda_wait(cuda_context *context, lane which) {
    poller wait(context);
    for (;;) {
        cudaError_t status = cudaStreamQuery(context->streams[which]);
        if (status != cudaErrorNotReady)
            return cuda_check(context, status, "running queued work") && !context->failed;
        // A collective that has lost a peer never ends, nor does whatever awaits it.
        if (!cuda_group_check(context))
            return false;
        wait.pause();
    }
}

bool cuda_finish(backend *base, error *error) {
    cuda_context *context = cuda_of(base);
    cuda_wait(context, LANE_COMPUTE);
    cuda_wait(context, LANE_TRANSFER);
    cuda_group_check(context);
    if (context->failed)
        *error = context->failure;
    return !context->failed;
}

void cuda_record(backend *base, lane which, int event) {
    cuda_context *context = cuda_of(base);
    INVARIANT(event >= 0 && event < BACKEND_EVENTS);
    cuda_check(context, cudaEventRecord(context->events[event], context->streams[which]),
               "recording an event");
}

void cuda_await(backend *base, lane which, int event) {
    cuda_context *context = cuda_of(base);
    INVARIANT(event >= 0 && event < BACKEND_EVENTS);
    cuda_check(context, cudaStreamWaitEvent(context->streams[which], context->events[event]),
               "awaiting an event");
}

void cuda_graph_begin(backend *base) {
    cuda_context *context = cuda_of(base);
    // Another thread may be in `download` meanwhile.
    cuda_check(
        context,
        cudaStreamBeginCapture(context->streams[LANE_COMPUTE], cudaStreamCaptureModeThreadLocal),
        "starting a graph");
}

graph *cuda_graph_end(backend *base, error *error) {
    cuda_context *context = cuda_of(base);
    cudaGraph_t recorded = nullptr;
    cudaGraphExec_t executable = nullptr;
    if (cuda_check(context, cudaStreamEndCapture(context->streams[LANE_COMPUTE], &recorded),
                   "recording a graph")) {
        if (!context->failed)
            cuda_check(context, cudaGraphInstantiate(&executable, recorded), "building a graph");
        cudaGraphDestroy(recorded);
    }
    if (context->failed) {
        *error = context->failure;
        return nullptr;
    }
    return new graph{executable};
}

void cuda_graph_replay(backend *base, graph *recorded) {
    cuda_context *context = cuda_of(base);
    cuda_check(context, cudaGraphLaunch(recorded->executable, context->streams[LANE_COMPUTE]),
               "replaying a graph");
}

void cuda_graph_free(backend *, graph *recorded) {
    if (recorded)
        cudaGraphExecDestroy(recorded->executable);
    delete recorded;
}

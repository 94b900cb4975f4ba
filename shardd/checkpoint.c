// Moves weights and optimizer state between a rank's arrays and a checkpoint's shards.
#include "shardd/checkpoint.h"

#include <unistd.h>

#include "common/base/number.h"
#include "common/checkpoint/checkpoint.h"
#include "common/control/fault.h"
#include "shardd/disk.h"

static const enum optimizer_array arrays[] = {[SAVED_WEIGHTS] = ARRAY_MASTER,
                                              [SAVED_FIRST] = ARRAY_FIRST,
                                              [SAVED_SECOND] = ARRAY_SECOND,
                                              [SAVED_AVERAGE] = ARRAY_AVERAGE};

struct saver {
    const struct holdings *holdings;
    struct save_request request;
    struct disk_task task;
};

// The next value of a shard that is being written.
struct cursor {
    struct saver *saver;
    const struct holding *holding;
    struct saved_model model;
    enum saved_array array;
    int32_t unit;
    int64_t element; // within the rank's share
};

static const struct holding *trained_holding(const struct holdings *holdings, int32_t model) {
    const struct job *job = &holdings->worker->job;
    const struct store *store = job_trained_store(job, model);
    return store ? &holdings->stores[store - job->stores] : NULL;
}

static bool fill_block(void *context, int64_t count, float *to, struct error *error) {
    struct cursor *cursor = context;
    const struct holding *holding = cursor->holding;
    struct backend *backend = holding->worker->backend;
    while (count) {
        int64_t share = cursor->model.shares[cursor->unit];
        int64_t taken = smaller(count, share - cursor->element);
        const float *from = holding_state(holding, arrays[cursor->array], cursor->unit,
                                          holding->state_shares.rank * share + cursor->element);
        if (!backend->download(backend, to, from, 4 * taken, error))
            return false;
        to += taken;
        count -= taken;
        cursor->element += taken;
        if (cursor->element == share) {
            cursor->element = 0;
            cursor->unit++;
        }
        if (cursor->unit == cursor->model.units) {
            cursor->unit = 0;
            cursor->array++;
        }
    }
    cursor->saver->task.blocks++;
    return true;
}

static bool check_fault_point(const struct saver *saver, const char *model, const char *place,
                              struct error *error) {
    return fault_point(getpid(), "step-%lld.%s.%s", (long long)saver->request.step, model, place) ||
           error_system(error, "cannot write in %s", saver->request.folder);
}

static bool save_model(struct saver *saver, int32_t model, struct error *error) {
    const struct worker *worker = saver->holdings->worker;
    struct cursor cursor = {.saver = saver, .holding = trained_holding(saver->holdings, model)};
    if (!cursor.holding)
        return true;
    cursor.model = saved_model_of(&worker->job, model);
    struct shard shard = {saver->request.folder, cursor.model.name, worker->id.rank,
                          saver->request.manifest_digest, saved_model_values(&cursor.model)};
    return check_fault_point(saver, shard.model, "write", error) &&
           shard_write(&shard, fill_block, &cursor, error) &&
           check_fault_point(saver, shard.model, "written", error);
}

static void *save(void *context) {
    struct saver *saver = context;
    saver->task.ok = true;
    for (int32_t model = 0; saver->task.ok && model < saver->holdings->worker->job.model_count;
         model++)
        saver->task.ok = save_model(saver, model, &saver->task.error);
    saver->task.done = true;
    return NULL;
}

struct saver *saver_start(const struct holdings *holdings, const struct save_request *request) {
    struct saver *saver = NEW(struct saver, 1);
    saver->holdings = holdings;
    saver->request = *request;
    INVARIANT(pthread_create(&saver->task.thread, NULL, save, saver) == 0);
    return saver;
}

bool saver_is_done(const struct saver *saver) {
    return saver->task.done;
}

bool saver_finish(struct saver *saver, struct error *error) {
    bool ok = disk_task_join(&saver->task, saver->holdings->worker, error);
    free(saver);
    return ok;
}

struct restorer {
    const struct checkpoint *checkpoint;
    const struct saved_model *model;
    const struct holding *holding;
};

static bool upload(const struct restorer *restorer, enum saved_array array, int32_t unit,
                   struct unit_range extent, void *to, struct error *error) {
    struct worker *worker = restorer->holding->worker;
    float *host = NEW(float, extent.count);
    bool ok =
        checkpoint_read(restorer->checkpoint, restorer->model,
                        (struct saved_range){array, unit, extent.first, extent.count}, host, error);
    worker->backend->copy(worker->backend, LANE_COMPUTE, to, host, 4 * extent.count);
    free(host);
    worker_progress(worker);
    return ok;
}

// The weights are the master copy rounded, as every update leaves them.
static bool restore_unit(const struct restorer *restorer, int32_t unit, void *staged,
                         struct error *error) {
    const struct holding *holding = restorer->holding;
    struct backend *backend = holding->worker->backend;
    struct unit_range extent =
        partition_extent(&holding->state_shares, holding->store->weights.sharded, unit);
    if (extent.count == 0)
        return true;
    bool ok = upload(restorer, SAVED_WEIGHTS, unit, extent, staged, error);
    backend->convert(backend, holding_trained_weights(holding, unit, extent.first), backend->dtype,
                     staged, DTYPE_FP32, extent.count);
    extent = holding_state_extent(holding, unit);
    for (enum saved_array array = 0; ok && array < COUNT_OF(arrays); array++)
        if (optimizer_has(holding->store, backend->dtype, arrays[array]))
            ok = upload(restorer, array, unit, extent,
                        holding_state(holding, arrays[array], unit, extent.first), error);
    return ok;
}

bool restore_stores(const struct holdings *holdings, void *staged, struct error *error) {
    const struct worker *worker = holdings->worker;
    struct checkpoint *checkpoint = checkpoint_open(worker->job.checkpoint, error);
    bool ok = checkpoint != NULL;
    for (int32_t model = 0; ok && model < worker->job.model_count; model++) {
        struct restorer restorer = {checkpoint, NULL, trained_holding(holdings, model)};
        if (!restorer.holding)
            continue;
        restorer.model = checkpoint_match(checkpoint, &worker->job, model, error);
        ok = restorer.model != NULL;
        for (int32_t unit = 0; ok && unit < restorer.model->units; unit++)
            ok = restore_unit(&restorer, unit, staged, error);
    }
    checkpoint_close(checkpoint);
    return ok && worker->backend->finish(worker->backend, error);
}

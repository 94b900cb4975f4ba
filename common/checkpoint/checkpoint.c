// Names checkpoints, writes and reads their manifests, and finds values in their shards.
#include "common/checkpoint/checkpoint.h"

#include <dirent.h>
#include <string.h>
#include <xxhash.h>

#include "common/base/file.h"
#include "common/base/number.h"
#include "common/job/partition.h"
#include "common/weights/slices.h"

#define MANIFEST "checkpoint.json"
#define MAX_SHARE ((int64_t)1 << 40)

enum { MAX_MANIFEST_BYTES = 1 << 20 };

char *checkpoint_path(const char *output_dir, int64_t step, const char *suffix) {
    return text_format("%s/checkpoints/step-%lld%s", output_dir, (long long)step, suffix);
}

step_list checkpoint_list(const char *output_dir, const char *suffix) {
    step_list steps = {0};
    char *folder = path_join(output_dir, "checkpoints");
    struct dirent **entries = NULL;
    for (int i = scandir(folder, &entries, NULL, versionsort) - 1; i >= 0; i--) {
        char *name = entries[i]->d_name;
        if (strncmp(name, "step-", 5) == 0 && name[5] >= '1' && name[5] <= '9') {
            int64_t step = strtoll(name + 5, &name, 10);
            if (strcmp(name, suffix) == 0)
                ARRAY_PUSH(&steps, step);
        }
        free(entries[i]);
    }
    free(entries);
    free(folder);
    return steps;
}

struct saved_model saved_model_of(const struct job *job, int32_t model) {
    const struct store *store = job_trained_store(job, model);
    struct layout layout = store_layout(job, store);
    struct partition partition = partition_state(job, store, 0);
    struct saved_model saved = {.name = job->models[model].name,
                                .head = store->shape.head,
                                .arrays = SAVED_AVERAGE + store->averaged,
                                .units = layout.units};
    for (int32_t unit = 0; unit < saved.units; unit++) {
        saved.elements[unit] = layout_unit(&layout, unit)->elements;
        saved.shares[unit] = partition_share(&partition, unit);
    }
    return saved;
}

// Where a unit starts in an array. The one after the last gives the array's size.
static int64_t unit_at(const struct saved_model *model, int32_t unit) {
    int64_t start = 0;
    for (int32_t earlier = 0; earlier < unit; earlier++)
        start += model->shares[earlier];
    return start;
}

int64_t saved_model_values(const struct saved_model *model) {
    return model->arrays * unit_at(model, model->units);
}

static const char *device_name(const struct job *job) {
    return job->device == DEVICE_CUDA ? "cuda" : "cpu";
}

// One number if the layers are all of one size, and otherwise a list.
static json_t *layer_sizes_to_json(const int64_t *sizes, int32_t layers) {
    int32_t alike = 1;
    while (alike < layers && sizes[alike] == sizes[0])
        alike++;
    if (alike == layers)
        return json_integer(sizes[0]);
    json_t *list = json_array();
    for (int32_t layer = 0; layer < layers; layer++)
        json_array_append_new(list, json_integer(sizes[layer]));
    return list;
}

static json_t *sizes_to_json(const int64_t *sizes, int32_t units) {
    return json_pack("{sI so sI}", "embedding", (json_int_t)sizes[0], "layer",
                     layer_sizes_to_json(sizes + 1, units - 2), "head",
                     (json_int_t)sizes[units - 1]);
}

json_t *saved_lora_of(const struct job *job, int32_t model) {
    const struct store *store = job_trained_store(job, model);
    const struct store *base = &job->stores[job->models[model].base];
    if (!store->lora.rank)
        return NULL;
    json_t *targets = json_array();
    for (int32_t i = 0; i < store->lora.target_count; i++)
        json_array_append_new(
            targets, json_string(module_of_target(&store->shape, &store->lora.targets[i])->name));
    json_t *lora = json_pack("{si sf so ss?}", "rank", store->lora.rank, "alpha",
                             (double)store->lora.alpha, "targets", targets, "base", store->folder);
    if (base->adapter_folder[0])
        json_object_set_new(lora, "base_adapter", json_string(base->adapter_folder));
    if (base->quantized)
        json_object_set_new(lora, "base_quantize", json_string("nf4"));
    if (store->random)
        json_object_set_new(lora, "base_seed", json_integer((json_int_t)job->seed));
    return lora;
}

static json_t *model_to_json(const struct job *job, int32_t model, int64_t version) {
    const struct store *store = job_trained_store(job, model);
    struct saved_model saved = saved_model_of(job, model);
    return json_pack("{ss sI sb sb si so so so*}", "name", saved.name, "version",
                     (json_int_t)version, "scalar_head", saved.head == HEAD_SCALAR, "averaged",
                     store->averaged, "layers", saved.units - 2, "elements",
                     sizes_to_json(saved.elements, saved.units), "shares",
                     sizes_to_json(saved.shares, saved.units), "lora", saved_lora_of(job, model));
}

bool checkpoint_write_manifest(const char *folder, json_t *manifest, const struct job *job,
                               const int64_t *versions, uint64_t *manifest_digest,
                               struct error *error) {
    const struct plan *plan = &job->plan;
    json_t *models = json_array(), *frozen = json_object();
    for (int32_t i = 0; i < job->model_count; i++) {
        if (job_trained_store(job, i))
            json_array_append_new(models, model_to_json(job, i, versions[i]));
        else
            json_object_set_new(frozen, job->models[i].name,
                                json_string(job->stores[job->models[i].base].folder));
    }
    json_t *whole = json_pack(
        "{si ss si s{ss si sb sb sb sI sI si} so so}", "format", CHECKPOINT_FORMAT, "baton",
        BATON_VERSION, "ranks", job->ranks, "plan", "device", device_name(job), "stage",
        plan->stage, "offload_optimizer", plan->offload_optimizer, "offload_parameters",
        plan->offload_parameters, "recompute", plan->recompute, "micro_batch_tokens",
        (json_int_t)plan->micro_batch_tokens, "logit_rows", (json_int_t)plan->logit_rows,
        "max_positions", plan->max_positions, "models", models, "frozen", frozen);
    json_object_update(whole, manifest);
    char *text = json_dumps(whole, JSON_INDENT(2) | JSON_REAL_PRECISION(17)); // loses no bit
    char *path = path_join(folder, MANIFEST);
    *manifest_digest = XXH3_64bits(text, strlen(text));
    bool ok = file_write(path, text, strlen(text), error);
    free(path);
    free(text);
    json_decref(whole);
    return ok;
}

static json_t *read_manifest(const char *folder, uint64_t *manifest_digest, struct error *error) {
    char *path = path_join(folder, MANIFEST);
    struct buffer text = {0};
    json_t *manifest = NULL;
    if (file_read(path, MAX_MANIFEST_BYTES, &text, error)) {
        json_error_t fault;
        *manifest_digest = XXH3_64bits(text.data, text.bytes);
        manifest = json_loadb(text.data, text.bytes, 0, &fault);
        if (!manifest)
            error_set(error, "%s, line %d: not valid JSON: %s", path, fault.line, fault.text);
    }
    buffer_free(&text);
    free(path);
    return manifest;
}

bool checkpoint_is_in(const char *folder) {
    return folder_has(folder, MANIFEST);
}

static json_int_t format_of(const json_t *manifest) {
    return json_integer_value(json_object_get(manifest, "format"));
}

bool checkpoint_is_too_new(const char *folder) {
    json_t *manifest = read_manifest(folder, &(uint64_t){0}, &(struct error){0});
    bool too_new = format_of(manifest) > CHECKPOINT_FORMAT;
    json_decref(manifest);
    return too_new;
}

static bool parse_size(const json_t *value, int64_t *size) {
    *size = json_integer_value(value);
    return json_is_integer(value) && *size >= 0 && *size <= MAX_SHARE;
}

static bool parse_sizes(const json_t *object, int32_t layers, int64_t *sizes) {
    const json_t *layer = json_object_get(object, "layer");
    bool listed = json_is_array(layer);
    if (listed && json_array_size(layer) != (size_t)layers)
        return false;
    for (int32_t i = 0; i < layers; i++)
        if (!parse_size(listed ? json_array_get(layer, i) : layer, &sizes[1 + i]))
            return false;
    return parse_size(json_object_get(object, "embedding"), &sizes[0]) &&
           parse_size(json_object_get(object, "head"), &sizes[1 + layers]);
}

static bool parse_model(json_t *object, int32_t ranks, struct saved_model *model) {
    json_t *elements, *shares;
    json_int_t version, layers;
    int scalar, averaged;
    if (json_unpack(object, "{ss sI sb sb sI so so s?o}", "name", &model->name, "version", &version,
                    "scalar_head", &scalar, "averaged", &averaged, "layers", &layers, "elements",
                    &elements, "shares", &shares, "lora", &model->lora) != 0 ||
        strchr(model->name, '/') || layers < 1 || layers > MAX_LAYERS ||
        !parse_sizes(elements, (int32_t)layers, model->elements) ||
        !parse_sizes(shares, (int32_t)layers, model->shares))
        return false;
    model->version = version;
    model->head = scalar ? HEAD_SCALAR : HEAD_LOGITS;
    model->arrays = SAVED_AVERAGE + averaged;
    model->units = (int32_t)layers + 2;
    for (int32_t unit = 0; unit < model->units; unit++)
        if (model->shares[unit] * ranks < model->elements[unit])
            return false;
    return true;
}

static bool parse_manifest(struct checkpoint *checkpoint, struct error *error) {
    json_t *manifest = checkpoint->manifest, *models = json_object_get(manifest, "models");
    if (format_of(manifest) > CHECKPOINT_FORMAT) {
        error_set(error, "%s has format %lld, and this release of Baton reads up to format %d",
                  checkpoint->folder, format_of(manifest), CHECKPOINT_FORMAT);
        return error_hint(error, "use the release that wrote it, or a later one");
    }
    json_int_t ranks = json_integer_value(json_object_get(manifest, "ranks"));
    size_t count = json_array_size(models);
    bool ok = format_of(manifest) >= 1 && ranks >= 1 && ranks <= MAX_RANKS && count >= 1 &&
              count <= MAX_MODELS;
    checkpoint->ranks = (int32_t)ranks;
    for (size_t i = 0; ok && i < count; i++)
        ok = parse_model(json_array_get(models, i), checkpoint->ranks,
                         &checkpoint->models[checkpoint->model_count++]);
    return ok || error_set(error, "%s/" MANIFEST " is not the manifest of a checkpoint",
                           checkpoint->folder);
}

struct shard checkpoint_shard(const struct checkpoint *checkpoint, const struct saved_model *model,
                              int32_t rank) {
    return (struct shard){checkpoint->folder, model->name, rank, checkpoint->manifest_digest,
                          saved_model_values(model)};
}

struct checkpoint *checkpoint_open(const char *folder, struct error *error) {
    struct checkpoint *checkpoint = NEW(struct checkpoint, 1);
    checkpoint->folder = text_copy(folder);
    checkpoint->manifest = read_manifest(folder, &checkpoint->manifest_digest, error);
    bool ok = checkpoint->manifest && parse_manifest(checkpoint, error);
    for (int32_t i = 0; ok && i < checkpoint->model_count; i++) {
        for (int32_t rank = 0; ok && rank < checkpoint->ranks; rank++) {
            struct shard shard = checkpoint_shard(checkpoint, &checkpoint->models[i], rank);
            ok = shard_check(&shard, error);
        }
    }
    if (ok)
        return checkpoint;
    checkpoint_close(checkpoint);
    return NULL;
}

void checkpoint_close(struct checkpoint *checkpoint) {
    if (!checkpoint)
        return;
    json_decref(checkpoint->manifest);
    free(checkpoint->folder);
    free(checkpoint);
}

bool checkpoint_verify(const struct checkpoint *checkpoint, int32_t rank, struct error *error) {
    for (int32_t i = 0; i < checkpoint->model_count; i++) {
        struct shard shard = checkpoint_shard(checkpoint, &checkpoint->models[i], rank);
        if (!shard_read(&shard, 0, shard.values, NULL, error))
            return false;
    }
    return true;
}

bool checkpoint_plan(const struct checkpoint *checkpoint, const struct job *job,
                     struct plan *plan) {
    const char *device;
    int stage, optimizer, parameters, recompute, tokens, logit_rows = 0, positions = 0;
    if (json_unpack(checkpoint->manifest, "{s{ss si sb sb sb si s?i s?i}}", "plan", "device",
                    &device, "stage", &stage, "offload_optimizer", &optimizer, "offload_parameters",
                    &parameters, "recompute", &recompute, "micro_batch_tokens", &tokens,
                    "logit_rows", &logit_rows, "max_positions", &positions) != 0)
        return false;
    if (logit_rows < 1) // a checkpoint that does not say had a quarter of its micro-batch
        logit_rows = (int)smaller(tokens, round_up(divide_up(tokens, 4), 64));
    *plan = (struct plan){.stage = stage,
                          .offload_optimizer = optimizer,
                          .offload_parameters = parameters,
                          .recompute = recompute,
                          .micro_batch_tokens = tokens,
                          .logit_rows = logit_rows,
                          .max_positions = positions};
    return checkpoint->ranks == job->ranks && strcmp(device, device_name(job)) == 0;
}

bool saved_model_fits(const struct saved_model *model, const struct layout *layout) {
    if (model->units != layout->units)
        return false;
    for (int32_t unit = 0; unit < model->units; unit++)
        if (model->elements[unit] != layout_unit(layout, unit)->elements)
            return false;
    return true;
}

const struct saved_model *checkpoint_match(const struct checkpoint *checkpoint,
                                           const struct job *job, int32_t model,
                                           struct error *error) {
    struct saved_model wanted = saved_model_of(job, model);
    struct layout layout = store_layout(job, job_trained_store(job, model));
    for (int32_t i = 0; i < checkpoint->model_count; i++) {
        const struct saved_model *saved = &checkpoint->models[i];
        if (strcmp(saved->name, wanted.name) == 0 && saved->arrays == wanted.arrays &&
            saved_model_fits(saved, &layout))
            return saved;
    }
    error_set(error, "%s has no %s of this job's shape", checkpoint->folder, wanted.name);
    error_hint(error, "restore the model that the job was started with, or choose another "
                      "output_dir");
    return NULL;
}

bool checkpoint_read(const struct checkpoint *checkpoint, const struct saved_model *model,
                     struct saved_range range, float *to, struct error *error) {
    int64_t share = model->shares[range.unit];
    int64_t start = range.array * unit_at(model, model->units) + unit_at(model, range.unit);
    int64_t done = 0;
    while (done < range.count && range.first + done < share * checkpoint->ranks) {
        int64_t at = range.first + done, taken = smaller(range.count - done, share - at % share);
        struct shard shard = checkpoint_shard(checkpoint, model, (int32_t)(at / share));
        if (!shard_read(&shard, start + at % share, taken, to + done, error))
            return false;
        done += taken;
    }
    memset(to + done, 0, (range.count - done) * sizeof(float));
    return true;
}

bool checkpoint_hint_retry(struct error *error) {
    struct error cause = *error;
    return error_hint(error,
                      "%s; the same command then resumes, and earlier checkpoints are unharmed",
                      cause.hint[0] ? cause.hint : "mend the cause");
}

// A model whose layers differ in their heads, window, rotation, biases and width computes and
// trains as in transformers, under every placement. tests/oracle/layers.py made the fixture.
#include <math.h>
#include <stdio.h>

#include "common/checkpoint/checkpoint.h"
#include "common/job/pieces.h"
#include "common/weights/settings.h"
#include "coordinator/plan/traffic.h"
#include "shardd/checkpoint.h"
#include "shardd/export.h"
#include "shardd/update.h"
#include "tests/core/sample_jobs.h"
#include "tests/layers/ranks.h"
#include "tests/weights/units.h"
#include "traind/trainer.h"

TestSuite(layers, .timeout = 120);

enum { ROWS = 70, PREFILLED = 60 }; // so decoding crosses the edge of a page
static const float TOLERANCE = 1e-4F;

static const char *fixture(const char *name) {
    return source_path(formatted("tests/fixtures/layers/%s", name));
}

// config.json gives the narrow layers, and the others' windows.
static struct model_shape mixed_shape(void) {
    struct model_shape shape = shape_of(fixture("model"));
    struct layer_shape *wide = &shape.types[shape.type_of_layer[1]];
    wide->attention.heads = 4;
    wide->attention.kv_heads = 2;
    wide->attention.qkv_bias = true;
    wide->attention.out_bias = true;
    wide->attention.rotary_base = 50;
    wide->mlp.width = 56;

    struct layer_shape unrotated = *shape_of_layer(&shape, 3);
    unrotated.attention.kv_heads = 2;
    unrotated.attention.head_size = 16;
    unrotated.attention.rotary_base = 0;
    unrotated.mlp.width = 8;
    cr_assert(shape_set_layer(&shape, 3, &unrotated) && shape.type_count == 3);
    return shape;
}

struct setting {
    int32_t ranks, stage;
    bool lora, recompute, offload;
    enum dtype dtype;
};

static const struct demand demand = {.max_positions = ROWS,
                                     .passes = true,
                                     .unit_tokens = ROWS,
                                     .update_tokens = ROWS,
                                     .sequences = 1,
                                     .group = 1,
                                     .prompt_tokens = PREFILLED,
                                     .new_tokens = ROWS - PREFILLED,
                                     .minibatches = 1,
                                     .updates = 1};

static struct job *planned_job(struct setting setting) {
    struct error error;
    struct job *job = job_of(mixed_shape(), setting.lora ? 3 : 0);
    job->ranks = setting.ranks;
    job->node_ranks = setting.ranks;
    job->dtype = setting.dtype;
    job->generator = 0;
    for (struct store *store = job->stores; store < job->stores + job->store_count; store++) {
        store->random = false;
        snprintf(store->folder, PATH_MAX, "%s", fixture("model"));
    }
    if (setting.lora) {
        job->stores[1].lora.alpha = 2;
        snprintf(job->stores[1].adapter_folder, PATH_MAX, "%s", fixture("adapter"));
    }
    struct plan_request request = free_request(demand, GIB, GIB);
    request.stage = setting.stage;
    request.recompute = setting.recompute;
    request.offload_parameters = setting.offload;
    assert_ok(plan_job(job, &request, &error));
    return job;
}

// What the ranks share. Only rank 0 writes to it.
struct trial {
    int32_t tokens[ROWS + 1];
    float expected[ROWS], trained[ROWS], decoded[ROWS]; // log-probs
    struct export_request export;
    struct save_request save;
};

static struct trial new_trial(struct setting setting) {
    struct error error;
    struct trial trial = {0};
    json_t *results = settings_read(fixture("results.json"), &error);
    assert_ok(results);
    const json_t *tokens = json_object_get(results, "tokens");
    const json_t *logprobs = json_object_get(results, setting.lora ? "lora" : "whole");
    for (int i = 0; i <= ROWS; i++)
        trial.tokens[i] = (int32_t)json_integer_value(json_array_get(tokens, i));
    for (int i = 0; i < ROWS; i++)
        trial.expected[i] = (float)json_number_value(json_array_get(logprobs, i));
    json_decref(results);
    snprintf(trial.export.folder, PATH_MAX, "%s", scratch_path("final"));
    return trial;
}

// Every rank takes the whole sequence, and its share of the mean cross-entropy.
static bool run_pass(struct rank *rank, struct trial *trial, struct error *error) {
    int32_t rows[ROWS];
    struct term terms[ROWS];
    for (int32_t row = 0; row < ROWS; row++) {
        rows[row] = row;
        terms[row] = (struct term){.weight = 1 / (float)(ROWS * rank->worker.job.ranks)};
    }
    struct pass_request request = {
        .loss = {.kind = LOSS_CROSS_ENTROPY, .inverse_temperature = 1, .scale = 1},
        .backward = true,
        .first = true,
        .last = true};
    struct batch batch = {.request = &request,
                          .rows = ROWS,
                          .outputs = ROWS,
                          .sequences = 1,
                          .segment_count = 1,
                          .tokens = trial->tokens,
                          .segments = &(struct segment){.length = ROWS},
                          .sequence_outputs = &(int32_t){ROWS},
                          .output_rows = rows,
                          .targets = trial->tokens + 1,
                          .terms = terms};
    float unread[ROWS];
    float *logprobs = rank->worker.id.rank == 0 ? trial->trained : unread;
    return trainer_run(&rank->worker, &rank->model, &batch, logprobs, &(struct pass_result){0},
                       error);
}

static bool export(struct rank *rank, void *context, struct error *error) {
    const struct trial *trial = context;
    return export_model(&rank->holdings, &trial->export, error);
}

// With an epsilon this large, AdamW subtracts the gradient.
static bool train(struct rank *rank, void *context, struct error *error) {
    static const struct update descent = {.gradient_scale = 1,
                                          .learning_rate = 1e9F,
                                          .epsilon = 1e9F,
                                          .correction1 = 1,
                                          .correction2 = 1};
    struct trial *trial = context;
    if (!run_pass(rank, trial, error))
        return false;
    update_store(&rank->holdings.stores[rank->worker.job.store_count - 1], &descent);
    return export(rank, trial, error) &&
           saver_finish(saver_start(&rank->holdings, &trial->save), error);
}

static void assert_close(const float *actual, const float *expected, int64_t count,
                         const char *what) {
    int64_t close = 0;
    while (close < count && fabsf(actual[close] - expected[close]) <= TOLERANCE)
        close++;
    cr_assert_eq(close, count, "%s: value %lld differs", what, (long long)close);
}

static void assert_close_weights(const char *folder, const char *expected_folder) {
    struct error error;
    struct model_shape shape = mixed_shape();
    struct layout layout = layout_of_base(&shape, DTYPE_FP32);
    struct weights_reader *ours = weights_open(folder, &shape, &error);
    assert_ok(ours);
    struct weights_reader *theirs = weights_open(expected_folder, &shape, &error);
    assert_ok(theirs);
    for (int32_t unit = 0; unit < layout.units; unit++) {
        float *actual = read_unit(ours, &layout, unit);
        float *expected = read_unit(theirs, &layout, unit);
        assert_close(actual, expected, layout_unit(&layout, unit)->elements,
                     formatted("unit %d", unit));
        free(actual);
        free(expected);
    }
    weights_close(ours);
    weights_close(theirs);
}

static void prepare_checkpoint(const struct job *job, struct save_request *save) {
    struct error error;
    json_t *manifest = json_object();
    snprintf(save->folder, PATH_MAX, "%s", scratch_path("checkpoint"));
    assert_ok(folder_make(save->folder, &error));
    assert_ok(checkpoint_write_manifest(save->folder, manifest, job, job->versions,
                                        &save->manifest_digest, &error));
    json_decref(manifest);
}

static void trains_and_resumes(struct setting setting) {
    struct job *job = planned_job(setting);
    struct trial trial = new_trial(setting);
    prepare_checkpoint(job, &trial.save);
    on_each_rank(job, train, &trial);
    assert_close(trial.trained, trial.expected, ROWS, "log-probs");
    assert_close_weights(scratch_path("final"), fixture(setting.lora ? "lora" : "whole"));
    free(job);

    setting.ranks = setting.ranks % 3 + 1;
    job = planned_job(setting);
    snprintf(job->checkpoint, PATH_MAX, "%s", trial.save.folder);
    snprintf(trial.export.folder, PATH_MAX, "%s", scratch_path("resumed"));
    on_each_rank(job, export, &trial);
    assert_same_tensors(scratch_path("resumed"), scratch_path("final"), CATALOG_MODEL);
    free(job);
}

#define TRAINS(name, ...)                                  \
    Test(layers, trains_and_resumes_##name) {              \
        trains_and_resumes((struct setting){__VA_ARGS__}); \
    }

TRAINS(on_one_rank, .ranks = 1)
TRAINS(offloaded_and_recomputed, .ranks = 1, .offload = true, .recompute = true)
TRAINS(at_stage_1, .ranks = 2, .stage = 1)
TRAINS(at_stage_2, .ranks = 3, .stage = 2)
TRAINS(at_stage_3, .ranks = 3, .stage = 3, .recompute = true)
TRAINS(with_lora, .ranks = 1, .lora = true)
TRAINS(with_lora_at_stage_3, .ranks = 2, .stage = 3, .lora = true, .recompute = true)

static struct unit_view whole_unit(const struct worker *worker, int32_t unit) {
    const struct job *job = &worker->job;
    struct unit_view view = {.weights = regions_at(&worker->regions, job_whole_unit(job, 0, unit))};
    if (job->store_count > 1)
        view.adapters = regions_at(&worker->regions, job_whole_unit(job, 1, unit));
    return view;
}

// Takes rows [first, first + count) through the cache, and gives the last one's log-prob. On the
// CPU an operation reads and writes ordinary memory.
static float run_cached(struct rank *rank, const int32_t *tokens, int32_t first, int32_t count) {
    static const int32_t page_table[] = {1, 0};
    const struct model *model = &rank->model;
    struct arena arena = {.start = (uintptr_t)rank->worker.regions.mapped[REGION_SCRATCH]};
    struct generation_workspace workspace = generation_workspace(&arena, &rank->worker.job);
    for (int32_t row = 0; row < count; row++)
        workspace.positions[row] = first + row;
    struct segment segment = {.length = count};
    int32_t last = count - 1;
    bool prefill = count > 1;
    struct pass pass = {.model = model,
                        .activations = workspace.activations,
                        .rows = count,
                        .tokens.index = tokens + first,
                        .positions.index = workspace.positions,
                        .segments = prefill ? &segment : NULL,
                        .host_segments = prefill ? &segment : NULL,
                        .segment_count = prefill,
                        .cache = {.data = workspace.pages,
                                  .page_stride = workspace.page_bytes / dtype_bytes(model->dtype),
                                  .page_count = COUNT_OF(page_table),
                                  .table = page_table,
                                  .table_stride = COUNT_OF(page_table)},
                        .output_count = 1,
                        .outputs.index = &last};
    struct head_view ends = {.embedding = whole_unit(&rank->worker, 0),
                             .head = whole_unit(&rank->worker, model->base.units - 1)};
    pass_embed(&pass, &ends.embedding);
    for (int32_t layer = 0; layer < model->shape.layers; layer++) {
        struct unit_view view = whole_unit(&rank->worker, 1 + layer);
        pass_layer(&pass, layer, &view);
    }
    pass_features(&pass, &ends);
    pass_logits(&pass, &ends, (struct chunk){0, 1});

    struct token_score score;
    struct score_tokens call = {.distribution = {.rows = 1,
                                                 .vocabulary = model->shape.vocabulary,
                                                 .stride = activations_output_width(model),
                                                 .logits = pass.activations.logits,
                                                 .inverse_temperature = 1},
                                .tokens = tokens + first + count,
                                .scores = &score};
    model->backend->score_tokens(model->backend, &call);
    return score.logprob;
}

static bool decode_and_score(struct rank *rank, void *context, struct error *error) {
    struct trial *trial = context;
    trial->decoded[PREFILLED - 1] = run_cached(rank, trial->tokens, 0, PREFILLED);
    for (int32_t row = PREFILLED; row < ROWS; row++)
        trial->decoded[row] = run_cached(rank, trial->tokens, row, 1);
    return run_pass(rank, trial, error);
}

Test(layers, decoding_gives_the_bits_of_training) {
    static const struct setting settings[] = {{.ranks = 1},
                                              {.ranks = 1, .dtype = DTYPE_BF16, .lora = true}};
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        struct job *job = planned_job(settings[i]);
        struct trial trial = new_trial(settings[i]);
        on_each_rank(job, decode_and_score, &trial);
        for (int32_t row = PREFILLED - 1; row < ROWS; row++)
            cr_assert(trial.decoded[row] < 0 && trial.decoded[row] == trial.trained[row], "row %d",
                      row);
        free(job);
    }
}

Test(layers, pages_pieces_and_traffic_count_each_layer_as_it_is) {
    struct job *job = planned_job((struct setting){.ranks = 2, .stage = 3, .dtype = DTYPE_BF16});
    struct model model = job_model(job, 0);
    cr_assert_eq(model_page_bytes(&model, 5), 2 * PAGE_TOKENS * (8 + 16 + 8 + 32 + 16) * 2);

    int64_t bytes = 0;
    for (int64_t number = 0; number < pieces_count(job); number++)
        bytes += pieces_find(job, number).bytes;
    cr_assert_eq(bytes, 2 * layout_elements(&model.base));

    // The backward pass gathers the first three layers again.
    struct partition weights = partition_weights(job, &job->stores[0], 0);
    int64_t again = 2 * partition_share(&weights, 1) + partition_share(&weights, 2);
    cr_assert_lt(partition_share(&weights, 1), partition_share(&weights, 2));
    cr_assert_eq(traffic_of_step(job, &demand).passes, partition_held(&weights, true) + again);
    free(job);
}

Test(layers, a_checkpoint_of_the_same_layers_in_another_order_is_refused) {
    struct error error;
    struct job *job = planned_job((struct setting){.ranks = 1});
    struct layout layout = store_layout(job, &job->stores[0]);
    struct saved_model saved = saved_model_of(job, 0);
    cr_assert(saved_model_fits(&saved, &layout));
    struct model_shape *shape = &job->stores[0].shape;
    struct layer_shape third = *shape_of_layer(shape, 2), fourth = *shape_of_layer(shape, 3);
    cr_assert(shape_set_layer(shape, 2, &fourth) && shape_set_layer(shape, 3, &third));
    layout = store_layout(job, &job->stores[0]);
    cr_assert_not(saved_model_fits(&saved, &layout));
    assert_refused(weights_open(fixture("model"), shape, &error), "layers.2.");
    free(job);
}

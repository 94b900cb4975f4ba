// What a slice holds, and what its group sends.
#include "common/base/memory.h"
#include "common/job/workspace.h"
#include "common/model/pass.h"
#include "coordinator/plan/traffic.h"
#include "tests/core/sample_jobs.h"
#include "tests/support/support.h"

static int64_t counted_bytes; // of this rank's shares

static void count_share(struct backend *backend, enum lane lane, void *whole, const void *share,
                        int64_t share_bytes) {
    (void)backend, (void)lane, (void)whole, (void)share;
    counted_bytes += share_bytes;
}

// Decodes a token, with weights of zero.
static void decode(const struct job *job, struct model *slice) {
    struct arena measured = {0};
    generation_workspace(&measured, job);
    char *memory = NEW(char, measured.peak_bytes), *weights = NEW(char, layout_bytes(&slice->base));
    struct generation_workspace workspace =
        generation_workspace(&(struct arena){.start = (uintptr_t)memory}, job);
    struct pass pass = {
        .model = slice,
        .activations = workspace.activations,
        .rows = 1,
        .tokens.index = workspace.tokens,
        .positions.index = workspace.positions,
        .cache = {workspace.pages, workspace.page_bytes / 2, 1, workspace.page_table, 1},
        .states = {workspace.states, workspace.slot_bytes, workspace.slot_table},
        .output_count = 1};
    struct head_view view = {{.weights = weights}, {.weights = weights}};
    pass_embed(&pass, &view.embedding);
    for (int32_t layer = 0; layer < slice->shape.layers; layer++)
        pass_layer(&pass, layer, &view.head);
    pass_features(&pass, &view);
    pass_logits(&pass, &view, (struct chunk){0, 1});
    free(memory);
    free(weights);
}

Test(parallel, a_token_sends_the_bytes_that_the_plan_says) {
    static const char *const names[] = {"opt", "llama", "olmo2", "qwen3_5_text",
                                        "qwen3_5_moe_text"};
    struct error error;
    struct backend *backend = backend_open(&(struct backend_options){.dtype = DTYPE_BF16}, &error);
    assert_ok(backend);
    backend->all_gather = count_share;
    for (size_t i = 0; i < 2 * COUNT_OF(names); i++) {
        const char *folder = source_path(formatted("tests/fixtures/models/%s", names[i / 2]));
        struct job *job = job_of(shape_of(folder), 0);
        int32_t degree = i % 2 ? 4 : 2;
        job->dtype = DTYPE_BF16;
        job->generator = 0;
        job->plan = (struct plan){.max_positions = 1,
                                  .tensor_parallel = degree,
                                  .decode_rows = 1,
                                  .cache_pages = 1,
                                  .state_slots = 1};
        struct model slice = job_generator(job, degree - 1);
        assert_ok(model_attach(&slice, backend, 1, &error));
        counted_bytes = 0;
        decode(job, &slice);
        cr_expect_gt(counted_bytes, 0);
        cr_expect_eq(traffic_of_token(job, true), (degree - 1) * counted_bytes, "%s", names[i / 2]);
        model_detach(&slice);
        free(job);
    }
    backend->close(backend);
}

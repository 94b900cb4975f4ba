// One pass for each model.
#include "coordinator/tasks/scoring.h"

#include "coordinator/tasks/reward_models.h"
#include "coordinator/tasks/rollout.h"

// The passes of one cycle, and the samples that they read.
struct scoring {
    struct trajectories *batch;
    struct model_pass passes[MAX_MODELS];
    size_t count;
    ARRAY(const struct sample *) samples; // the trajectories' own, branch by branch
    struct sample *inputs;                // [reward models, trajectories]
    const struct sample **input_pointers; // likewise
};

static struct model_pass *add_pass(struct scoring *scoring, int32_t model, struct workload workload,
                                   float inverse_temperature) {
    struct model_pass *pass = &scoring->passes[scoring->count++];
    *pass = (struct model_pass){
        .model = model,
        .workload = workload,
        .loss = {.kind = LOSS_NONE, .inverse_temperature = inverse_temperature}};
    pass->outputs = NEW(float, workload_outputs(&pass->workload));
    return pass;
}

// NULL if there is no such model, or every episode has failed.
static struct model_pass *add_token_pass(struct scoring *scoring, int32_t model,
                                         float inverse_temperature) {
    struct workload workload = {scoring->samples.items, (int64_t)scoring->samples.count, 1,
                                OUTPUT_BEFORE_TRAINED};
    return model == NONE || !scoring->samples.count
               ? NULL
               : add_pass(scoring, model, workload, inverse_temperature);
}

static bool add_reward_model(struct scoring *scoring, const struct setup *setup, int index,
                             bool evaluates, struct error *error) {
    const struct reward_model *model = &setup->models.reward_models[index];
    size_t count = scoring->batch->count;
    for (size_t i = 0; i < count; i++) {
        struct sample *input = &scoring->inputs[index * count + i];
        scoring->input_pointers[index * count + i] = input;
        if (!reward_model_input(setup, model, &scoring->batch->items[i], evaluates, input, error))
            return false;
    }
    add_pass(
        scoring, model->model,
        (struct workload){scoring->input_pointers + index * count, (int64_t)count, 1, OUTPUT_LAST},
        1);
    return true;
}

// A policy whose embeddings are padded further than the teacher's can sample a spare id that the
// teacher has no row for. Such a token counts as one that the teacher finds very unlikely.
static void penalise_spare_ids(struct model_pass *teacher, const struct job *job) {
    static const float spare_logprob = -20;
    int32_t vocabulary = job->stores[job->models[teacher->model].base].shape.vocabulary;
    float *output = teacher->outputs;
    for (int64_t i = 0; i < teacher->workload.count; i++) {
        const struct sample *sample = teacher->workload.samples[i];
        for (size_t j = 0; j < sample->spans.count; j++) {
            struct span span = sample->spans.items[j];
            for (int32_t at = span_first_trained(span); span.trained && at < span.end;
                 at++, output++)
                if (sample->tokens.items[at] >= vocabulary)
                    *output = spare_logprob;
        }
    }
}

static bool run_passes(struct run *run, struct scoring *scoring, unsigned scores,
                       struct error *error) {
    const struct models *models = run->models;
    struct trajectories *batch = scoring->batch;
    bool baselines = scores & SCORE_BASELINES, evaluation = scores & SCORE_EVALUATION;
    int reward_models = scores & SCORE_REWARDS ? models->reward_model_count : 0;
    for (size_t i = 0; i < batch->count; i++)
        for (size_t j = 0; j < trajectory_sample_count(&batch->items[i]); j++)
            ARRAY_PUSH(&scoring->samples, trajectory_sample(&batch->items[i], j));
    for (int j = 0; j < reward_models; j++)
        if (!add_reward_model(scoring, run->setup, j, evaluation, error))
            return false;
    float inverse_temperature = rollout_inverse_temperature(
        evaluation ? &run->config->eval.generation : &run->config->generation);
    const struct model_pass *reference =
        add_token_pass(scoring, baselines ? models->reference : NONE, inverse_temperature);
    struct model_pass *teacher = add_token_pass(
        scoring, baselines || evaluation ? models->teacher : NONE, inverse_temperature);
    const struct model_pass *critic = add_token_pass(scoring, baselines ? models->critic : NONE, 1);
    const struct model_pass *policy = add_token_pass(
        scoring, scores & SCORE_LOGPROBS ? models->primary : NONE, inverse_temperature);
    if (!trainer_score(run->trainer, scoring->passes, scoring->count, error))
        return false;
    if (teacher)
        penalise_spare_ids(teacher, &run->setup->job);

    int64_t first = 0;
    for (size_t i = 0; i < batch->count; i++) {
        struct trajectory *trajectory = &batch->items[i];
        int32_t length = trajectory_trained_tokens(trajectory);
        for (int j = 0; j < reward_models; j++)
            rewards_set(run->setup->rewards, (int64_t)i, models->reward_models[j].reward,
                        scoring->passes[j].outputs[i]);
        if (reference)
            trajectory->reference = memory_copy(reference->outputs + first, length * sizeof(float));
        if (teacher)
            trajectory->teacher = memory_copy(teacher->outputs + first, length * sizeof(float));
        if (critic)
            trajectory->values = memory_copy(critic->outputs + first, length * sizeof(float));
        if (policy)
            ARRAY_APPEND(&trajectory->logprobs, policy->outputs + first, length);
        first += length;
    }
    return true;
}

bool scoring_run(struct run *run, struct trajectories *batch, unsigned scores,
                 struct error *error) {
    size_t inputs = run->models->reward_model_count * batch->count;
    struct scoring scoring = {.batch = batch,
                              .inputs = NEW(struct sample, inputs),
                              .input_pointers = NEW(const struct sample *, inputs)};
    run_enter(run, PHASE_SCORE);
    bool ok = run_passes(run, &scoring, scores, error);
    for (size_t i = 0; i < scoring.count; i++)
        free(scoring.passes[i].outputs);
    for (size_t i = 0; i < inputs; i++)
        sample_free(&scoring.inputs[i]);
    free(scoring.inputs);
    free(scoring.input_pointers);
    ARRAY_FREE(&scoring.samples);
    return ok;
}

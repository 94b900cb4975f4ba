// Generates episodes, and gathers their rewards and baselines.
#include "coordinator/loop/rollout.h"

#include <math.h>

#include "common/base/number.h"
#include "coordinator/loop/generation.h"

struct submission {
    const struct run *run;
    struct episodes *episodes;
    ARRAY(struct buffer) full_prompts; // one for each group, if any reward reads text
};

static void submission_free(struct submission *submission) {
    for (size_t i = 0; i < submission->full_prompts.count; i++)
        buffer_free(&submission->full_prompts.items[i]);
    ARRAY_FREE(&submission->full_prompts);
}

static bool rewards_read_text(const struct setup *setup) {
    return setup->rewards && rewards_count(setup->rewards) > setup->models.reward_model_count;
}

static struct buffer full_prompt(const struct episode *episode, const struct tokenizer *tokenizer) {
    struct buffer text = {0};
    if (tokenizer)
        tokenizer_decode(tokenizer, episode->sample.tokens.items, episode->prompt_tokens,
                         DECODE_KEEP_SPECIAL, &text);
    else if (json_is_string(episode->text.prompt))
        buffer_printf(&text, "%s", json_string_value(episode->text.prompt));
    return text;
}

// Does all that needs no completion, at a time when the devices are not waiting for it.
static bool begin_rewards(void *context, struct error *error) {
    struct submission *submission = context;
    const struct setup *setup = submission->run->setup;
    struct episodes *episodes = submission->episodes;
    if (!episodes_read_texts(episodes, error))
        return false;
    for (size_t i = 0; rewards_read_text(setup) && i < episodes->count; i += episodes->group)
        ARRAY_PUSH(&submission->full_prompts,
                   full_prompt(&episodes->items[i], setup->models.tokenizer));
    if (setup->rewards)
        rewards_begin(setup->rewards, submission->run->at.step, (int64_t)episodes->count,
                      (int64_t)episodes->group);
    return true;
}

static void spell_out(const struct episode *episode, const struct tokenizer *tokenizer,
                      struct reward_input *input) {
    episode_text(episode, tokenizer, &input->completion);
    if (tokenizer)
        tokenizer_decode(tokenizer, input->completion_ids, input->completion_tokens,
                         DECODE_KEEP_SPECIAL, &input->full_completion);
    else
        episode_text(episode, NULL, &input->full_completion);
}

static void submit(void *context, size_t index) {
    const struct submission *submission = context;
    const struct setup *setup = submission->run->setup;
    const struct episode *episode = &submission->episodes->items[index];
    if (episode->finished)
        journal_advance(submission->run->journal, 1);
    if (!setup->rewards)
        return;
    struct reward_input input = {.row = episode->row,
                                 .columns = episode->text.columns,
                                 .prompt = episode->text.prompt,
                                 .completion_ids = episode_completion(episode),
                                 .completion_tokens = episode_length(episode)};
    if (submission->full_prompts.items) {
        input.full_prompt = submission->full_prompts.items[index / submission->episodes->group];
        spell_out(episode, setup->models.tokenizer, &input);
    }
    rewards_submit(setup->rewards, (int64_t)index, &input);
    buffer_free(&input.completion);
    buffer_free(&input.full_completion);
}

bool rollout_generate(struct run *run, struct episodes *episodes,
                      const struct config_generation *settings, int64_t step, struct error *error) {
    struct submission submission = {.run = run, .episodes = episodes};
    struct generation generation = {.engine = &run->engine,
                                    .settings = settings,
                                    .tokenizer = run->models->tokenizer,
                                    .end_tokens = run->models->end_tokens,
                                    .step = step,
                                    .episodes = episodes,
                                    .on_started = begin_rewards,
                                    .on_finished = submit,
                                    .context = &submission};
    run_enter(run, PHASE_GATHER);
    if (!engine_open(&run->engine, PURPOSE_GENERATE, model_bit(run->models->primary), error))
        return false;
    run_enter(run, PHASE_GENERATE);
    bool ok = generation_run(&generation, error);
    submission_free(&submission);
    if (!ok)
        return false;
    run_enter(run, PHASE_RELEASE);
    return engine_close(&run->engine, NULL, error);
}

bool rollout_adopt(struct run *run, struct episodes *episodes, struct error *error) {
    struct submission submission = {.run = run, .episodes = episodes};
    if (!begin_rewards(&submission, error))
        return false;
    for (size_t i = 0; i < episodes->count; i++)
        submit(&submission, i);
    submission_free(&submission);
    return true;
}

// What a reward model reads: the episode, ending with its end token, and losing its start if it
// has more tokens than the model has positions.
static bool judged_sample(const struct run *run, const struct reward_model *judge,
                          const struct episode *episode, struct sample *sample,
                          struct error *error) {
    const struct job *job = &run->setup->job;
    int32_t positions = job->stores[job->models[judge->model].base].shape.max_positions;
    int32_t limit = (int32_t)smaller(job->plan.max_positions, positions ? positions : INT32_MAX);
    if (!judge->same_tokens) {
        struct buffer text = {0};
        episode_text(episode, run->models->tokenizer, &text);
        bool ok = dataset_reward_sample(judge->tokenizer, episode->text.prompt, text.data,
                                        text.bytes, limit, sample, error);
        buffer_free(&text);
        return ok || error_context(error, "row %lld", (long long)episode->row);
    }
    const int32_t *tokens = episode->sample.tokens.items;
    int64_t count = (int64_t)episode->sample.tokens.count;
    int32_t end = tokenizer_end_token(judge->tokenizer);
    bool add_end = end != TOKEN_NONE && tokens[count - 1] != end;
    int64_t lost = larger(0, count + add_end - limit);
    sample_append(sample, tokens + lost, count - lost, false, VERSION_NONE);
    sample_append(sample, &end, add_end, false, VERSION_NONE);
    return true;
}

// The sweeps of one cycle, and the samples that they read.
struct scoring {
    struct episodes *episodes;
    struct sweep sweeps[MAX_MODELS];
    size_t count;
    struct sample *judged;         // [judges, episodes]
    const struct sample **samples; // [1 + judges, episodes]: the episodes' own, then `judged`
};

static struct sweep *add_sweep(struct scoring *scoring, int32_t model, size_t sample_set,
                               float inverse_temperature) {
    if (model == NONE)
        return NULL;
    size_t count = scoring->episodes->count;
    struct sweep *sweep = &scoring->sweeps[scoring->count++];
    *sweep =
        (struct sweep){.model = model,
                       .workload = {scoring->samples + sample_set * count, (int64_t)count, 1,
                                    sample_set ? OUTPUT_LAST : OUTPUT_BEFORE_TRAINED},
                       .loss = {.kind = LOSS_NONE, .inverse_temperature = inverse_temperature}};
    sweep->outputs = NEW(float, workload_outputs(&sweep->workload));
    return sweep;
}

static float *outputs_of(const struct sweep *sweep, int64_t first, const struct episode *episode) {
    return memory_copy(sweep->outputs + first, episode_length(episode) * sizeof(float));
}

static bool run_models(struct run *run, struct scoring *scoring, unsigned scores,
                       struct error *error) {
    const struct models *models = run->models;
    struct episodes *episodes = scoring->episodes;
    size_t count = episodes->count;
    int judges = scores & SCORE_REWARDS ? models->reward_model_count : 0;
    for (size_t i = 0; i < count; i++)
        scoring->samples[i] = &episodes->items[i].sample;
    for (int j = 0; j < judges; j++) {
        for (size_t i = 0; i < count; i++) {
            struct sample *sample = &scoring->judged[j * count + i];
            scoring->samples[(1 + j) * count + i] = sample;
            if (!judged_sample(run, &models->reward_models[j], &episodes->items[i], sample, error))
                return false;
        }
        add_sweep(scoring, models->reward_models[j].model, 1 + j, 1);
    }
    bool baselines = scores & SCORE_BASELINES;
    float heat = generation_inverse_temperature(&run->config->generation);
    const struct sweep *reference =
        add_sweep(scoring, baselines ? models->reference : NONE, 0, heat);
    const struct sweep *critic = add_sweep(scoring, baselines ? models->critic : NONE, 0, 1);
    const struct sweep *policy =
        add_sweep(scoring, scores & SCORE_LOGPROBS ? models->primary : NONE, 0, heat);
    if (!passes_score(&run->engine, scoring->sweeps, scoring->count, error))
        return false;

    int64_t first = 0;
    for (size_t i = 0; i < count; first += episode_length(&episodes->items[i++])) {
        struct episode *episode = &episodes->items[i];
        for (int j = 0; j < judges; j++)
            rewards_set(run->setup->rewards, (int64_t)i, models->reward_models[j].reward,
                        scoring->sweeps[j].outputs[i]);
        if (reference)
            episode->reference = outputs_of(reference, first, episode);
        if (critic)
            episode->values = outputs_of(critic, first, episode);
        for (int32_t t = 0; policy && t < episode_length(episode); t++)
            ARRAY_PUSH(&episode->logprobs, policy->outputs[first + t]);
    }
    return true;
}

static bool await_rewards(struct run *run, struct episodes *episodes, struct error *error) {
    struct rewards *rewards = run->setup->rewards;
    enum rewards_state state;
    run_enter(run, PHASE_REWARD);
    while ((state = rewards_poll(rewards, error)) == REWARDS_WAITING) {
        struct arrival arrival;
        if (!engine_poll(&run->engine, rewards_descriptor(rewards), &arrival, error))
            return false;
        message_free(&arrival.message);
    }
    for (size_t i = 0; state == REWARDS_DONE && i < episodes->count; i++) {
        struct episode *episode = &episodes->items[i];
        episode->reward = rewards_total(rewards, (int64_t)i);
        episode->extras = rewards_extras(rewards, (int64_t)i);
        episode->rewards = NEW(double, rewards_count(rewards));
        for (int reward = 0; reward < rewards_count(rewards); reward++)
            episode->rewards[reward] = rewards_value(rewards, (int64_t)i, reward);
    }
    return state == REWARDS_DONE;
}

bool rollout_score(struct run *run, struct episodes *episodes, unsigned scores,
                   struct error *error) {
    size_t judged = run->models->reward_model_count * episodes->count;
    struct scoring scoring = {.episodes = episodes,
                              .judged = NEW(struct sample, judged),
                              .samples = NEW(const struct sample *, judged + episodes->count)};
    run_enter(run, PHASE_SCORE);
    bool ok = run_models(run, &scoring, scores, error);
    for (size_t i = 0; i < scoring.count; i++)
        free(scoring.sweeps[i].outputs);
    for (size_t i = 0; i < judged; i++)
        sample_free(&scoring.judged[i]);
    free(scoring.judged);
    free(scoring.samples);
    return ok && (!(scores & SCORE_REWARDS) || !run->setup->rewards ||
                  await_rewards(run, episodes, error));
}

void rollout_log(struct run *run, const struct episodes *episodes, int64_t step, int64_t count) {
    for (int64_t i = 0; i < smaller(count, (int64_t)episodes->count); i++)
        journal_sample(run->journal,
                       episode_to_json(&episodes->items[i], step, run->models->tokenizer));
}

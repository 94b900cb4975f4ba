// Decodes trajectories for the rewards, and waits for their answers.
#include "coordinator/tasks/rewarding.h"

#include "coordinator/text/message.h"

static bool rewards_read_text(const struct setup *setup) {
    return setup->rewards && rewards_count(setup->rewards) > setup->models.reward_model_count;
}

static struct buffer full_prompt(const struct trajectory *trajectory,
                                 const struct tokenizer *tokenizer) {
    struct token_range prompt = trajectory_prompt(trajectory);
    struct buffer text = {0};
    if (tokenizer)
        tokenizer_decode(tokenizer, prompt.ids, prompt.count, DECODE_KEEP_SPECIAL, &text);
    else if (json_is_string(trajectory->text.prompt))
        buffer_printf(&text, "%s", json_string_value(trajectory->text.prompt));
    return text;
}

bool rewarding_begin(struct rewarding *rewarding, const struct run *run, struct trajectories *batch,
                     struct error *error) {
    const struct setup *setup = run->setup;
    *rewarding = (struct rewarding){.setup = setup, .batch = batch};
    if (!trajectories_read_texts(batch, error))
        return false;
    for (size_t i = 0; rewards_read_text(setup) && i < batch->count; i += batch->group)
        ARRAY_PUSH(&rewarding->full_prompts,
                   full_prompt(&batch->items[i], setup->models.tokenizer));
    if (setup->rewards)
        rewards_begin(setup->rewards, run->at.step, (int64_t)batch->count, (int64_t)batch->group);
    return true;
}

void rewarding_free(struct rewarding *rewarding) {
    for (size_t i = 0; i < rewarding->full_prompts.count; i++)
        buffer_free(&rewarding->full_prompts.items[i]);
    ARRAY_FREE(&rewarding->full_prompts);
}

static void decode_completion(const struct trajectory *trajectory,
                              const struct tokenizer *tokenizer, struct reward_input *input) {
    trajectory_text(trajectory, tokenizer, &input->completion);
    if (tokenizer)
        tokenizer_decode(tokenizer, input->completion_ids, input->completion_tokens,
                         DECODE_KEEP_SPECIAL, &input->full_completion);
    else
        trajectory_text(trajectory, NULL, &input->full_completion);
}

static struct reward_input input_of(const struct trajectory *trajectory) {
    struct token_range completion = trajectory_completion(trajectory);
    return (struct reward_input){.row = trajectory->row,
                                 .columns = trajectory->text.columns,
                                 .prompt = trajectory->text.prompt,
                                 .completion_ids = completion.ids,
                                 .completion_tokens = completion.count};
}

void rewarding_submit(const struct rewarding *rewarding, size_t index) {
    const struct setup *setup = rewarding->setup;
    const struct trajectory *trajectory = &rewarding->batch->items[index];
    if (!setup->rewards)
        return;
    struct reward_input input = input_of(trajectory);
    if (rewarding->full_prompts.items) {
        input.full_prompt = rewarding->full_prompts.items[index / rewarding->batch->group];
        decode_completion(trajectory, setup->models.tokenizer, &input);
    }
    rewards_submit(setup->rewards, (int64_t)index, &input);
    buffer_free(&input.completion);
    buffer_free(&input.full_completion);
}

json_t *rewarding_describe_prompt(const struct rewarding *rewarding, size_t index) {
    const struct setup *setup = rewarding->setup;
    const struct trajectory *trajectory = &rewarding->batch->items[index];
    struct reward_input input = input_of(trajectory);
    input.full_prompt = full_prompt(trajectory, setup->models.tokenizer);
    json_t *sample = rewards_describe(setup->rewards, &setup->config, &input);
    buffer_free(&input.full_prompt);
    return sample;
}

// What a reward is told beyond that of a single turn.
static json_t *describe_episode(const struct trajectory *trajectory,
                                const struct tokenizer *tokenizer, const json_t *outcome) {
    const struct branch *branch = trajectory->episode->latest;
    struct span last = branch->sample.spans.items[branch->sample.spans.count - 1];
    struct buffer text = {0};
    tokenizer_decode(tokenizer, branch->sample.tokens.items + last.start, last.end - last.start,
                     DECODE_SKIP_SPECIAL, &text);
    json_t *messages = branch->messages ? json_array() : NULL;
    for (size_t i = branch->prompt_messages; i < json_array_size(branch->messages); i++)
        json_array_append(messages, json_array_get(branch->messages, i));
    return json_pack("{si so so* sO*}", "turns", trajectory->episode->turns, "last_turn",
                     string_from_buffer(&text), "messages", messages, "tool_rewards",
                     json_object_get(outcome, "tool_rewards"));
}

void rewarding_submit_episode(const struct rewarding *rewarding, size_t index,
                              const json_t *outcome) {
    const struct setup *setup = rewarding->setup;
    const struct tokenizer *tokenizer = setup->models.tokenizer;
    const struct trajectory *trajectory = &rewarding->batch->items[index];
    if (!setup->rewards)
        return;
    struct reward_input input = input_of(trajectory);
    input.full_prompt = full_prompt(trajectory, tokenizer);
    decode_completion(trajectory, tokenizer, &input);
    input.episode = describe_episode(trajectory, tokenizer, outcome);
    input.scores = json_object_get(outcome, "scores");
    rewards_submit(setup->rewards, (int64_t)index, &input);
    json_decref(input.episode);
    buffer_free(&input.full_prompt);
    buffer_free(&input.completion);
    buffer_free(&input.full_completion);
}

void rewarding_skip(const struct rewarding *rewarding, size_t index) {
    if (rewarding->setup->rewards)
        rewards_skip(rewarding->setup->rewards, (int64_t)index);
}

bool rewarding_submit_all(const struct run *run, struct trajectories *batch, struct error *error) {
    struct rewarding rewarding;
    bool ok = rewarding_begin(&rewarding, run, batch, error);
    for (size_t i = 0; ok && i < batch->count; i++)
        rewarding_submit(&rewarding, i);
    rewarding_free(&rewarding);
    return ok;
}

struct wait {
    struct rewards *rewards;
    enum rewards_state state;
};

static bool poll_rewards(void *context, struct error *error) {
    struct wait *wait = context;
    wait->state = rewards_poll(wait->rewards, error);
    return wait->state != REWARDS_FAILED;
}

bool rewarding_await(struct run *run, struct trajectories *batch, struct error *error) {
    struct rewards *rewards = run->setup->rewards;
    if (!rewards)
        return true;
    run_enter(run, PHASE_REWARD);
    struct wait wait = {.rewards = rewards};
    event_loop_add_descriptor(run->loop, rewards_descriptor(rewards),
                              (struct event_handler){poll_rewards, &wait});
    bool ok = poll_rewards(&wait, error);
    while (ok && wait.state == REWARDS_WAITING)
        ok = event_loop_run_once(run->loop, error);
    event_loop_remove(run->loop, &wait);
    run->reward_failed = wait.state == REWARDS_FAILED;

    for (size_t i = 0; ok && i < batch->count; i++) {
        struct trajectory *trajectory = &batch->items[i];
        trajectory->reward = rewards_total(rewards, (int64_t)i);
        trajectory->extras = rewards_extras(rewards, (int64_t)i);
        trajectory->rewards = NEW(double, rewards_count(rewards));
        for (int reward = 0; reward < rewards_count(rewards); reward++)
            trajectory->rewards[reward] = rewards_value(rewards, (int64_t)i, reward);
    }
    return ok;
}

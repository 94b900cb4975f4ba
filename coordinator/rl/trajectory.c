// Makes, extends and frees trajectories.
#include "coordinator/rl/trajectory.h"

#include <math.h>
#include <string.h>

bool trajectories_add(struct trajectories *batch, int64_t index, int64_t sampling_key,
                      struct error *error) {
    struct example example;
    if (!dataset_example(batch->dataset, index, &example, error))
        return false;
    for (size_t number = 0; number < batch->group; number++)
        ARRAY_PUSH(batch, (struct trajectory){.example = index,
                                              .row = example.row,
                                              .number = (int32_t)number,
                                              .sampling_key = sampling_key,
                                              .sample = sample_copy(&example.samples[0]),
                                              .worker = NONE,
                                              .reward = NAN});
    example_free(&example);
    return true;
}

bool trajectories_read_texts(struct trajectories *batch, struct error *error) {
    for (size_t i = 0; i < batch->count; i++) {
        struct trajectory *trajectory = &batch->items[i];
        const struct example_text *first = &(trajectory - trajectory->number)->text;
        if (trajectory->number > 0)
            trajectory->text =
                (struct example_text){json_incref(first->columns), json_incref(first->prompt),
                                      json_incref(first->completion)};
        else if (!dataset_text(batch->dataset, trajectory->example, &trajectory->text, error))
            return false;
    }
    return true;
}

void trajectories_move_group(struct trajectories *from, size_t first, struct trajectories *to) {
    for (size_t i = first; i < first + from->group; i++) {
        ARRAY_PUSH(to, from->items[i]);
        from->items[i] = (struct trajectory){0};
    }
}

void trajectories_move_first(struct trajectories *from, size_t groups, struct trajectories *to) {
    size_t count = groups * from->group;
    if (!count)
        return;
    ARRAY_APPEND(to, from->items, count);
    from->count -= count;
    memmove(from->items, from->items + count, from->count * sizeof *from->items);
}

struct trajectories trajectories_copy(const struct trajectories *batch) {
    struct trajectories copy = {.group = batch->group, .dataset = batch->dataset};
    ARRAY_APPEND(&copy, batch->items, batch->count);
    for (size_t i = 0; i < copy.count; i++) {
        const struct trajectory *original = &batch->items[i];
        struct trajectory *trajectory = &copy.items[i];
        trajectory->sample = sample_copy(&original->sample);
        memset(&trajectory->logprobs, 0, sizeof trajectory->logprobs);
        ARRAY_APPEND(&trajectory->logprobs, original->logprobs.items, original->logprobs.count);
    }
    return copy;
}

void trajectory_free(struct trajectory *trajectory) {
    if (trajectory->episode) {
        branches_free(&trajectory->episode->branches);
        free(trajectory->episode->failure);
        free(trajectory->episode);
    }
    example_text_free(&trajectory->text);
    sample_free(&trajectory->sample);
    ARRAY_FREE(&trajectory->logprobs);
    free(trajectory->rewards);
    json_decref(trajectory->extras);
    free(trajectory->reference);
    free(trajectory->teacher);
    free(trajectory->values);
    free(trajectory->advantages);
    free(trajectory->returns);
}

void trajectories_free(struct trajectories *batch) {
    for (size_t i = 0; i < batch->count; i++)
        trajectory_free(&batch->items[i]);
    ARRAY_FREE(batch);
}

static void append_draw(struct trajectory *trajectory, struct draw draw, int64_t version) {
    struct sample *sample = &trajectory->sample;
    struct span *last = &sample->spans.items[sample->spans.count - 1];
    if (last->trained && last->version == version) {
        ARRAY_PUSH(&sample->tokens, draw.token);
        last->end++;
    } else {
        sample_append(sample, &draw.token, 1, true, version);
    }
    ARRAY_PUSH(&trajectory->logprobs, draw.logprob);
}

void trajectory_extend(struct trajectory *trajectory, const struct sample_event *event) {
    for (int32_t i = 0; i < event->draw_count; i++)
        append_draw(trajectory, event->draws[i], event->version);
    trajectory->worker = event->worker;
    trajectory->finish = event->finish;
}

void trajectory_truncate(struct trajectory *trajectory, int32_t trained_tokens) {
    struct sample *sample = &trajectory->sample;
    struct span *last = &sample->spans.items[sample->spans.count - 1];
    int32_t dropped = (int32_t)trajectory->logprobs.count - trained_tokens;
    INVARIANT(last->trained && dropped > 0 && dropped < last->end - last->start);
    last->end -= dropped;
    sample->tokens.count = last->end;
    trajectory->logprobs.count = trained_tokens;
    trajectory->finish = FINISH_NONE;
}

int32_t trajectory_stale_tokens(const struct trajectory *trajectory, int64_t version) {
    const struct sample *sample = &trajectory->sample;
    int32_t count = 0;
    for (size_t i = 0; i < sample->spans.count; i++) {
        struct span span = sample->spans.items[i];
        if (span.trained && span.version < version)
            count += span.end - span.start;
    }
    return count;
}

void trajectory_take_episode(struct trajectory *trajectory, const struct episode *episode) {
    struct episode_counts counts = episode_counts(episode);
    struct episode_result *result = trajectory->episode = NEW(struct episode_result, 1);
    *result = (struct episode_result){.branches = episode_branches(episode),
                                      .turns = counts.turns,
                                      .tool_calls = counts.tool_calls,
                                      .tool_errors = counts.malformed_turns};
    result->latest = result->branches.items;
    for (size_t i = 0; i < result->branches.count; i++) {
        const struct branch *branch = &result->branches.items[i];
        ARRAY_APPEND(&trajectory->logprobs, branch->logprobs.items, branch->logprobs.count);
        if (branch->latest)
            result->latest = branch;
    }
    sample_free(&trajectory->sample);
    trajectory->sample = sample_copy(&result->latest->sample);
    trajectory->finish = result->latest->finish;
    trajectory->worker = result->latest->worker;
}

void trajectory_fail(struct trajectory *trajectory, const char *cause) {
    trajectory->episode = NEW(struct episode_result, 1);
    trajectory->episode->failure = text_copy(cause);
}

int32_t trajectory_trained_tokens(const struct trajectory *trajectory) {
    int32_t tokens = 0;
    for (size_t i = 0; i < trajectory_sample_count(trajectory); i++)
        tokens += sample_trained_tokens(trajectory_sample(trajectory, i));
    return tokens;
}

struct token_range trajectory_prompt(const struct trajectory *trajectory) {
    const struct sample *sample = &trajectory->sample;
    if (trajectory->episode && trajectory->episode->latest)
        return (struct token_range){sample->tokens.items,
                                    trajectory->episode->latest->prompt_tokens};
    for (size_t i = 0; i < sample->spans.count; i++)
        if (sample->spans.items[i].trained)
            return (struct token_range){sample->tokens.items,
                                        span_first_trained(sample->spans.items[i])};
    return (struct token_range){sample->tokens.items, (int32_t)sample->tokens.count};
}

struct token_range trajectory_completion(const struct trajectory *trajectory) {
    const struct sample *sample = &trajectory->sample;
    int32_t start = trajectory_prompt(trajectory).count, end = start;
    for (size_t i = 0; i < sample->spans.count; i++)
        if (sample->spans.items[i].trained)
            end = sample->spans.items[i].end;
    return (struct token_range){start ? sample->tokens.items + start : NULL, end - start};
}

void trajectory_text(const struct trajectory *trajectory, const struct tokenizer *tokenizer,
                     struct buffer *text) {
    const json_t *given = trajectory->text.completion;
    struct token_range completion = trajectory_completion(trajectory);
    if (given)
        buffer_append(text, json_string_value(given), json_string_length(given));
    else
        tokenizer_decode(tokenizer, completion.ids, completion.count, DECODE_SKIP_SPECIAL, text);
}

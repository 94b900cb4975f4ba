// The fields of a line, which docs/output.md describes.
#include "coordinator/tasks/sample_log.h"

#include <math.h>

#include "common/base/number.h"

static json_t *ids_to_json(struct token_range tokens) {
    json_t *array = json_array();
    for (int32_t i = 0; i < tokens.count; i++)
        json_array_append_new(array, json_integer(tokens.ids[i]));
    return array;
}

static json_t *prompt_to_json(const struct trajectory *trajectory,
                              const struct tokenizer *tokenizer) {
    if (json_is_string(trajectory->text.prompt) || !tokenizer)
        return json_incref(trajectory->text.prompt);
    struct token_range tokens = trajectory_prompt(trajectory);
    struct buffer text = {0};
    tokenizer_decode(tokenizer, tokens.ids, tokens.count, DECODE_KEEP_SPECIAL, &text);
    json_t *prompt = json_stringn(text.data, text.bytes);
    buffer_free(&text);
    return prompt;
}

// One for each token of the completion: null for those that are not trained.
static json_t *logprobs_to_json(const struct trajectory *trajectory) {
    const struct sample *sample = &trajectory->sample;
    json_t *array = json_array();
    size_t next = 0;
    for (size_t i = 0; i < sample->spans.count && next < trajectory->logprobs.count; i++) {
        struct span span = sample->spans.items[i];
        for (int32_t at = span_first_trained(span); at < span.end; at++) {
            if (span.trained)
                json_array_append_new(array, journal_number(trajectory->logprobs.items[next++]));
            else if (next)
                json_array_append_new(array, json_null());
        }
    }
    return array;
}

static bool has_several_versions(const struct sample *sample) {
    int64_t last = sample->spans.count ? sample->spans.items[sample->spans.count - 1].version : 0;
    for (size_t i = 0; i < sample->spans.count; i++) {
        int64_t version = sample->spans.items[i].version;
        if (version != VERSION_NONE && version != last)
            return true;
    }
    return false;
}

// Likewise.
static json_t *versions_to_json(const struct trajectory *trajectory) {
    const struct sample *sample = &trajectory->sample;
    int32_t start = trajectory_prompt(trajectory).count;
    int32_t end = start + trajectory_completion(trajectory).count;
    json_t *array = json_array();
    for (size_t i = 0; i < sample->spans.count; i++) {
        struct span span = sample->spans.items[i];
        for (int64_t at = larger(span.start, start); at < smaller(span.end, end); at++)
            json_array_append_new(array, span.trained ? json_integer(span.version) : json_null());
    }
    return array;
}

static double mean_advantage(const struct trajectory *trajectory) {
    if (!trajectory->advantages)
        return NAN;
    double mean = 0;
    for (size_t i = 0; i < trajectory->logprobs.count; i++)
        mean += trajectory->advantages[i] / (double)trajectory->logprobs.count;
    return mean;
}

// `tokenizer` is NULL for a job with no model.
static json_t *line_of(const struct trajectory *trajectory, int64_t step,
                       const struct tokenizer *tokenizer) {

    const struct sample *sample = &trajectory->sample;
    bool sampled = trajectory->finish != FINISH_NONE;
    struct process_name worker = process_name(ROLE_GEND, trajectory->worker);
    struct buffer completion = {0};
    trajectory_text(trajectory, tokenizer, &completion);

    json_t *line = json_object();
    set_count(line, "step", step);
    set_count(line, "row", trajectory->row);
    set_count(line, "sample", trajectory->number);
    set_count(line, "version", sampled ? sample->spans.items[sample->spans.count - 1].version : 0);
    json_object_set_new(line, "worker",
                        trajectory->worker != NONE ? json_string(worker.text) : json_null());
    json_object_set_new(line, "prompt", prompt_to_json(trajectory, tokenizer));
    json_object_set_new(line, "completion", json_stringn(completion.data, completion.bytes));
    json_object_set_new(line, "prompt_ids", ids_to_json(trajectory_prompt(trajectory)));
    json_object_set_new(line, "completion_ids", ids_to_json(trajectory_completion(trajectory)));
    json_object_set_new(line, "logprobs", logprobs_to_json(trajectory));
    json_object_set_new(line, "finish", json_pack("s?", finish_name(trajectory->finish)));
    if (has_several_versions(sample))
        json_object_set_new(line, "versions", versions_to_json(trajectory));
    set_number(line, "reward", trajectory->reward);
    set_number(line, "advantage", mean_advantage(trajectory));
    buffer_free(&completion);
    return line;
}

void sample_log_write(const struct run *run, const struct trajectories *batch, int64_t step,
                      int64_t count) {
    for (int64_t i = 0; i < smaller(count, (int64_t)batch->count); i++)
        journal_sample(run->journal, line_of(&batch->items[i], step, run->models->tokenizer));
}

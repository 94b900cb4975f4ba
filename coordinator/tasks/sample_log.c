// The fields of a line, which docs/output.md describes.
#include "coordinator/tasks/sample_log.h"

#include <math.h>

#include "common/base/number.h"
#include "coordinator/text/message.h"

// What one line shows: a trajectory, or one branch of its episode.
struct shown {
    const struct trajectory *trajectory;
    const struct branch *branch; // or NULL
    const struct sample *sample;
    struct token_range prompt, completion;
    size_t first_trained, trained; // its part of the trajectory's arrays by trained token
};

static struct shown show(const struct trajectory *trajectory, size_t index, size_t first_trained) {
    if (!trajectory->episode)
        return (struct shown){trajectory,
                              NULL,
                              &trajectory->sample,
                              trajectory_prompt(trajectory),
                              trajectory_completion(trajectory),
                              0,
                              trajectory->logprobs.count};
    const struct branch *branch = &trajectory->episode->branches.items[index];
    const int32_t *ids = branch->sample.tokens.items;
    int32_t start = branch->prompt_tokens, end = (int32_t)branch->sample.tokens.count;
    return (struct shown){trajectory,
                          branch,
                          &branch->sample,
                          {ids, start},
                          {ids + start, end - start},
                          first_trained,
                          branch->logprobs.count};
}

static json_t *ids_to_json(struct token_range tokens) {
    json_t *array = json_array();
    for (int32_t i = 0; i < tokens.count; i++)
        json_array_append_new(array, json_integer(tokens.ids[i]));
    return array;
}

static json_t *decoded(const struct tokenizer *tokenizer, struct token_range tokens,
                       enum decode_mode mode) {
    struct buffer text = {0};
    tokenizer_decode(tokenizer, tokens.ids, tokens.count, mode, &text);
    return string_from_buffer(&text);
}

static json_t *prompt_to_json(struct shown shown, const struct tokenizer *tokenizer) {
    json_t *given = shown.trajectory->text.prompt;
    if (!shown.branch && (json_is_string(given) || !tokenizer))
        return json_incref(given);
    return decoded(tokenizer, shown.prompt, DECODE_KEEP_SPECIAL);
}

static json_t *completion_to_json(struct shown shown, const struct tokenizer *tokenizer) {
    json_t *given = shown.trajectory->text.completion;
    return given ? json_incref(given) : decoded(tokenizer, shown.completion, DECODE_SKIP_SPECIAL);
}

// The part of a span that lies in the completion.
static struct token_range completion_part(struct shown shown, struct span span) {
    int32_t start = (int32_t)larger(span.start, shown.prompt.count);
    int32_t end = (int32_t)smaller(span.end, shown.prompt.count + shown.completion.count);
    return (struct token_range){shown.sample->tokens.items + start,
                                (int32_t)larger(end - start, 0)};
}

// One for each token of the completion: null for those that are not trained.
static json_t *logprobs_to_json(struct shown shown) {
    json_t *array = json_array();
    size_t next = shown.first_trained;
    for (size_t i = 0; shown.trained && i < shown.sample->spans.count; i++) {
        struct span span = shown.sample->spans.items[i];
        for (int32_t left = completion_part(shown, span).count; left > 0; left--)
            json_array_append_new(
                array, span.trained ? journal_number(shown.trajectory->logprobs.items[next++])
                                    : json_null());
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

static double mean_advantage(struct shown shown) {
    if (!shown.trajectory->advantages)
        return NAN;
    double mean = 0;
    for (size_t i = 0; i < shown.trained; i++)
        mean += shown.trajectory->advantages[shown.first_trained + i] / (double)shown.trained;
    return mean;
}

static void add_rewards(json_t *line, const struct trajectory *trajectory,
                        const struct rewards *rewards) {
    json_t *values = json_object();
    for (int i = 0; trajectory->rewards && i < rewards_count(rewards); i++)
        set_number(values, rewards_name(rewards, i), trajectory->rewards[i]);
    json_object_set_new(line, "rewards", values);
    json_object_set_new(line, "answer", json_pack("O?", rewards_answer(trajectory->text.columns)));
}

static void add_branch(json_t *line, struct shown shown, const struct tokenizer *tokenizer) {
    json_t *trained = json_array(), *spans = json_array();
    for (size_t i = 0; i < shown.sample->spans.count; i++) {
        struct span span = shown.sample->spans.items[i];
        struct token_range part = completion_part(shown, span);
        for (int32_t t = 0; t < part.count; t++)
            json_array_append_new(trained, json_integer(span.trained));
        if (part.count)
            json_array_append_new(spans, json_pack("{sbso}", "trained", span.trained, "text",
                                                   decoded(tokenizer, part, DECODE_KEEP_SPECIAL)));
    }
    set_count(line, "branch", shown.branch - shown.trajectory->episode->branches.items);
    json_object_set_new(line, "messages", json_pack("O?", shown.branch->messages));
    json_object_set_new(line, "trained", trained);
    json_object_set_new(line, "spans", spans);
}

static json_t *line_of(const struct run *run, struct shown shown, int64_t step, const char *set) {
    const struct tokenizer *tokenizer = run->models->tokenizer; // NULL for a job with no model
    const struct trajectory *trajectory = shown.trajectory;
    const struct sample *sample = shown.sample;
    bool sampled = trajectory->finish != FINISH_NONE;
    bool is_side_branch = shown.branch && shown.branch != trajectory->episode->latest;
    struct process_name worker =
        process_name(ROLE_GEND, is_side_branch ? shown.branch->worker : trajectory->worker);
    enum finish finish = is_side_branch ? shown.branch->finish : trajectory->finish;

    json_t *line = json_object();
    set_count(line, "step", step);
    if (set)
        json_object_set_new(line, "set", json_string(set));
    set_count(line, "row", trajectory->row);
    set_count(line, "sample", trajectory->number);
    set_count(line, "version", sampled ? sample->spans.items[sample->spans.count - 1].version : 0);
    json_object_set_new(line, "worker",
                        trajectory->worker != NONE ? json_string(worker.text) : json_null());
    json_object_set_new(line, "prompt", prompt_to_json(shown, tokenizer));
    json_object_set_new(line, "completion", completion_to_json(shown, tokenizer));
    json_object_set_new(line, "prompt_ids", ids_to_json(shown.prompt));
    json_object_set_new(line, "completion_ids", ids_to_json(shown.completion));
    json_object_set_new(line, "logprobs", logprobs_to_json(shown));
    json_object_set_new(line, "finish", json_pack("s?", finish_name(finish)));
    if (has_several_versions(sample))
        json_object_set_new(line, "versions", versions_to_json(trajectory));
    set_number(line, "reward", trajectory->reward);
    set_number(line, "advantage", mean_advantage(shown));
    add_rewards(line, trajectory, run->setup->rewards);
    if (shown.branch)
        add_branch(line, shown, tokenizer);
    return line;
}

static void write_lines(const struct run *run, const struct trajectories *batch, int64_t step,
                        const struct eval_set *set, int64_t count) {
    for (int64_t i = 0; i < smaller(count, (int64_t)batch->count); i++) {
        if (run->episodes && !batch->items[i].episode) // the job has failed before it ended
            continue;
        size_t trained = 0;
        for (size_t j = 0; j < trajectory_sample_count(&batch->items[i]); j++) {
            struct shown shown = show(&batch->items[i], j, trained);
            if (set)
                journal_eval_sample(run->journal, line_of(run, shown, step, set->name));
            else
                journal_sample(run->journal, line_of(run, shown, step, NULL));
            trained += shown.trained;
        }
    }
}

void sample_log_write(const struct run *run, const struct trajectories *batch, int64_t step,
                      int64_t count) {
    write_lines(run, batch, step, NULL, count);
}

void sample_log_write_evaluated(const struct run *run, const struct trajectories *batch,
                                const struct eval_set *set, int64_t count) {
    write_lines(run, batch, run->at.step, set, count);
}

// Makes, frees and prints episodes.
#include "coordinator/loop/episode.h"

#include <math.h>

#include "common/control/process.h"
#include "common/job/job.h"
#include "coordinator/output/journal.h"

bool episodes_add(struct episodes *episodes, int64_t index, struct error *error) {
    struct example example;
    if (!dataset_example(episodes->dataset, index, &example, error))
        return false;
    const struct sample *sample = &example.samples[0];
    for (size_t number = 0; number < episodes->group; number++) {
        struct episode episode = {.example = index,
                                  .row = example.row,
                                  .number = (int32_t)number,
                                  .sample = sample_copy(sample),
                                  .prompt_tokens =
                                      (int32_t)sample->tokens.count - sample_trained_tokens(sample),
                                  .worker = NONE,
                                  .reward = NAN};
        ARRAY_PUSH(episodes, episode);
    }
    example_free(&example);
    return true;
}

bool episodes_read_texts(struct episodes *episodes, struct error *error) {
    for (size_t i = 0; i < episodes->count; i++) {
        struct episode *episode = &episodes->items[i];
        const struct example_text *first = &(episode - episode->number)->text;
        if (episode->number > 0)
            episode->text =
                (struct example_text){json_incref(first->columns), json_incref(first->prompt),
                                      json_incref(first->completion)};
        else if (!dataset_text(episodes->dataset, episode->example, &episode->text, error))
            return false;
    }
    return true;
}

void episode_free(struct episode *episode) {
    example_text_free(&episode->text);
    sample_free(&episode->sample);
    ARRAY_FREE(&episode->logprobs);
    free(episode->rewards);
    json_decref(episode->extras);
    free(episode->reference);
    free(episode->values);
    free(episode->advantages);
    free(episode->returns);
}

void episodes_free(struct episodes *episodes) {
    for (size_t i = 0; i < episodes->count; i++)
        episode_free(&episodes->items[i]);
    ARRAY_FREE(episodes);
}

void episode_text(const struct episode *episode, const struct tokenizer *tokenizer,
                  struct buffer *text) {
    const json_t *given = episode->text.completion;
    if (given)
        buffer_append(text, json_string_value(given), json_string_length(given));
    else
        tokenizer_decode(tokenizer, episode_completion(episode), episode_length(episode),
                         DECODE_SKIP_SPECIAL, text);
}

static json_t *ids_to_json(const int32_t *ids, int32_t count) {
    json_t *array = json_array();
    for (int32_t i = 0; i < count; i++)
        json_array_append_new(array, json_integer(ids[i]));
    return array;
}

static json_t *prompt_to_json(const struct episode *episode, const struct tokenizer *tokenizer) {
    if (json_is_string(episode->text.prompt) || !tokenizer)
        return json_incref(episode->text.prompt);
    struct buffer text = {0};
    tokenizer_decode(tokenizer, episode->sample.tokens.items, episode->prompt_tokens,
                     DECODE_KEEP_SPECIAL, &text);
    json_t *prompt = json_stringn(text.data, text.bytes);
    buffer_free(&text);
    return prompt;
}

json_t *episode_to_json(const struct episode *episode, int64_t step,
                        const struct tokenizer *tokenizer) {
    const struct sample *sample = &episode->sample;
    bool sampled = episode->worker != NONE;
    int64_t version = sampled ? sample->spans.items[sample->spans.count - 1].version : 0;
    json_t *logprobs = json_array();
    double advantage = episode->advantages ? 0 : NAN;
    for (size_t i = 0; i < episode->logprobs.count; i++) {
        json_array_append_new(logprobs, journal_number(episode->logprobs.items[i]));
        if (episode->advantages)
            advantage += episode->advantages[i] / (double)episode->logprobs.count;
    }
    struct buffer completion = {0};
    episode_text(episode, tokenizer, &completion);
    struct process_name worker = process_name(sampled ? ROLE_GEND : ROLE_TRAIND, episode->worker);
    json_t *line = json_pack(
        "{sI sI si sI ss? so ss% so so so ss? so so}", "step", (json_int_t)step, "row",
        (json_int_t)episode->row, "sample", episode->number, "version", (json_int_t)version,
        "worker", sampled ? worker.text : NULL, "prompt", prompt_to_json(episode, tokenizer),
        "completion", completion.data, completion.bytes, "prompt_ids",
        ids_to_json(sample->tokens.items, episode->prompt_tokens), "completion_ids",
        ids_to_json(episode_completion(episode), episode_length(episode)), "logprobs", logprobs,
        "finish", sampled ? episode->stopped ? "stop" : "length" : NULL, "reward",
        journal_number(episode->reward), "advantage", journal_number(advantage));
    buffer_free(&completion);
    return line;
}

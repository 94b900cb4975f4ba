// Takes a row from its JSON to checked tokens within the job's limits.
#include "coordinator/data/prepare.h"

#include <string.h>
#include <xxhash.h>

#include "coordinator/data/encode.h"

static bool check_vocabulary(const struct example *example, int32_t vocabulary,
                             struct error *error) {
    for (int i = 0; i < example->sample_count; i++)
        for (size_t at = 0; at < example->samples[i].tokens.count; at++) {
            int32_t token = example->samples[i].tokens.items[at];
            if (token < vocabulary)
                continue;
            error_set(error, "token id %d is outside the model's vocabulary of %d", token,
                      vocabulary);
            return error_hint(error, "the ids must come from the model's own tokenizer");
        }
    return true;
}

static int64_t count_tokens(const struct example *example) {
    int64_t tokens = 0;
    for (int i = 0; i < example->sample_count; i++)
        tokens += (int64_t)example->samples[i].tokens.count;
    return tokens;
}

// Returns whether the example is within its limit, after truncation if that is allowed.
static bool fit(const struct dataset_request *request, enum row_use use, struct example *example,
                struct prepared *prepared) {
    bool is_prompt = use == USE_PROMPT;
    int32_t limit = is_prompt ? request->max_prompt_tokens : request->max_tokens;
    int32_t tokens = example_longest_sample(example);
    bool cut_short =
        use == USE_SFT && example->sample_count > 1 && count_tokens(example) > EXAMPLE_MAX_TOKENS;
    if (tokens <= limit && !cut_short)
        return true;
    if (request->config->data.too_long == CONFIG_TOO_LONG_TRUNCATE) {
        example_truncate(example, request->tokenizer, use, limit, is_prompt ? limit : limit / 2);
        prepared->counts.truncated = 1;
        return true;
    }
    if (tokens <= limit) {
        error_set(&prepared->error,
                  "the row's turns, each in a context of its own, have more than %d tokens in all",
                  EXAMPLE_MAX_TOKENS);
        return error_hint(&prepared->error, "split the conversation, or set model.chat_template to "
                                            "a template that keeps earlier reasoning");
    }
    error_set(&prepared->error, "the %s has %d tokens, and data.%s is %d",
              is_prompt ? "prompt" : "row", tokens, is_prompt ? "max_prompt_tokens" : "max_tokens",
              limit);
    return error_hint(&prepared->error,
                      "raise the limit, or set data.too_long to \"drop\" or \"truncate\"");
}

static bool is_identical_pair(const struct example *example, enum row_use use) {
    if (!(USED_BY(use) & PAIR_USES) || example->sample_count != 2)
        return false;
    const struct sample *chosen = &example->samples[0], *rejected = &example->samples[1];
    return chosen->tokens.count == rejected->tokens.count &&
           memcmp(chosen->tokens.items, rejected->tokens.items,
                  chosen->tokens.count * sizeof(int32_t)) == 0;
}

// Corpora keep their blank lines as rows.
static bool is_blank_text(const struct row *row, enum row_use use) {
    return (use == USE_SFT || use == USE_SCORE) && json_is_string(row->prompt) &&
           json_string_length(row->prompt) + json_string_length(row->completions[0]) == 0;
}

static void keep(const struct example *example, enum row_use use, struct prepared *prepared) {
    struct dataset_counts *counts = &prepared->counts;
    prepared->outcome = ROW_KEPT;
    example_pack(example, &prepared->record);
    counts->kept = 1;
    counts->identical_pairs = is_identical_pair(example, use);
    counts->samples = example->sample_count;
    counts->tokens = count_tokens(example);
    counts->longest_prompt = example_prompt_tokens(example);
    counts->longest_sample = example_longest_sample(example);
    counts->digest =
        XXH3_64bits_withSeed(prepared->record.data, prepared->record.bytes, counts->rows_digest);
}

void prepare_row(const struct dataset_request *request, const struct corpus *corpus, int64_t number,
                 struct extent extent, struct prepared *prepared) {
    *prepared = (struct prepared){.outcome = ROW_FAILED};
    struct error *error = &prepared->error;
    enum row_use use = corpus->rules.use;
    struct row row = {0};
    struct example example = {0};
    char *json = spool_read(&corpus->spool, extent, error);
    json_t *columns =
        json ? corpus_read_row(corpus, number, json, extent.bytes, &row, error) : NULL;
    if (!columns)
        goto done;
    prepared->counts.rows_digest = XXH3_64bits(json, extent.bytes);
    if (is_blank_text(&row, use)) {
        prepared->outcome = ROW_EMPTY;
        goto done;
    }
    struct encoder encoder = {.tokenizer = request->tokenizer,
                              .rules = &corpus->rules,
                              .row = &row,
                              .max_tokens = request->max_tokens,
                              .truncates =
                                  request->config->data.too_long == CONFIG_TOO_LONG_TRUNCATE,
                              .example = &example,
                              .error = error};
    if (request->tokenizer &&
        !(encode_row(&encoder) && check_vocabulary(&example, request->vocabulary, error)))
        goto done;
    if (!fit(request, use, &example, prepared))
        prepared->outcome = ROW_TOO_LONG;
    else if (use == USE_SFT && sample_trained_tokens(&example.samples[0]) == 0)
        prepared->outcome = ROW_EMPTY;
    else
        keep(&example, use, prepared);
done:
    example_free(&example);
    prepared->counts.elaborate = row.elaborate;
    prepared->notices = json_incref(row.notices);
    prepared->columns = columns;
    row_free(&row);
    free(json);
}

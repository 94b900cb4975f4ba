// Tokenizes rows, marks what is trained, and adds end tokens.
//
// A prompt and its completion are tokenized as one text, so the ids do not depend on where a file
// draws the line between them. A token that straddles the line is trained.
#include "coordinator/data/encode.h"

#include "common/base/number.h"
#include "coordinator/data/parts.h"
#include "coordinator/data/turns.h"
#include "coordinator/text/chat.h"

void encode_append(struct sample *sample, const int32_t *ids, size_t start, size_t end,
                   bool trained) {
    if (start < end)
        sample_append(sample, ids + start, end - start, trained, VERSION_NONE);
}

static void append_end_token(struct sample *sample, int32_t token) {
    struct span *last = sample->spans.count ? &sample->spans.items[sample->spans.count - 1] : NULL;
    if (!last || !last->trained) {
        sample_append(sample, &token, 1, true, VERSION_NONE);
    } else if (sample->tokens.items[last->end - 1] != token) {
        ARRAY_PUSH(&sample->tokens, token);
        last->end++;
    }
}

// A text that a chat template has rendered spells out the start token that the tokenizer adds.
static bool has_two_starts(const struct tokenizer *tokenizer, const struct encoding *encoding) {
    int32_t start = tokenizer_start_token(tokenizer);
    return encoding->ids.count > 1 && encoding->ids.items[0] == start &&
           encoding->ids.items[1] == start && encoding->offsets.items[1] == 0;
}

static bool encode_strings(struct encoder *encoder, const json_t *completion) {
    const json_t *prompt = encoder->row->prompt;
    struct buffer text = {0};
    struct encoding encoding = {0};
    size_t prompt_bytes = json_string_length(prompt);
    buffer_append(&text, json_string_value(prompt), prompt_bytes);
    buffer_append(&text, json_string_value(completion), json_string_length(completion));
    bool ok = tokenizer_encode(encoder->tokenizer, text.data, text.bytes,
                               ENCODE_ADD_SPECIAL | ENCODE_OFFSETS, &encoding, encoder->error);
    if (ok) {
        size_t start = text.bytes && has_two_starts(encoder->tokenizer, &encoding);
        size_t count = encoding.ids.count,
               first = start; // the first token that ends past the prompt
        if (text.bytes == prompt_bytes)
            first = count;
        while (prompt_bytes && first + 1 < count &&
               (size_t)encoding.offsets.items[first + 1] <= prompt_bytes)
            first++;
        struct sample *sample = example_add_sample(encoder->example);
        encode_append(sample, encoding.ids.items, start, first, false);
        encode_append(sample, encoding.ids.items, first, count, true);
        encoder->row->elaborate |= start > 0;
    }
    encoding_free(&encoding);
    buffer_free(&text);
    return ok;
}

static bool encode_ids(const json_t *ids, struct sample *sample, struct error *error) {
    size_t count = json_array_size(ids);
    int32_t *tokens = NEW(int32_t, count);
    bool ok = count > 0 || error_set(error, "\"prompt_ids\" must be a list of token ids");
    for (size_t i = 0; ok && i < count; i++) {
        const json_t *id = json_array_get(ids, i);
        double value = json_number_value(id);
        if (json_is_number(id) && value >= 0 && value <= INT32_MAX && value == (int32_t)value)
            tokens[i] = (int32_t)value;
        else
            ok = error_set(error, "item %zu of \"prompt_ids\" is not a token id", i + 1);
    }
    encode_append(sample, tokens, 0, count, false);
    free(tokens);
    return ok;
}

bool encode_row(struct encoder *encoder) {
    const struct tokenizer *tokenizer = encoder->tokenizer;
    const struct row *row = encoder->row;
    struct example *example = encoder->example;
    struct error *error = encoder->error;
    enum row_use use = encoder->rules->use;
    if (row->prompt_ids)
        return encode_ids(row->prompt_ids, example_add_sample(example), error);
    bool raw = json_is_string(row->prompt);
    bool needs_end = use == USE_REWARD || (raw && (use == USE_SFT || use == USE_DPO));
    if (needs_end && tokenizer_end_token(tokenizer) == TOKEN_NONE) {
        error_set(error, "the tokenizer has no end token to close the row with");
        return error_hint(error, "name one in the model's eos_token");
    }
    for (int i = 0; i < larger(1, row->completion_count); i++) {
        const json_t *completion = row->completions[i];
        if (!(raw ? encode_strings(encoder, completion) : turns_encode(encoder, completion)))
            return false;
        struct sample *sample = &example->samples[example->sample_count - 1];
        if (needs_end)
            append_end_token(sample, tokenizer_end_token(tokenizer));
        if (sample->tokens.count == 0)
            return error_set(error, "the row has no tokens");
    }
    return true;
}

static int32_t prompt_tokens_of(const struct sample *sample) {
    return sample->spans.items[0].trained ? 0 : sample->spans.items[0].end;
}

int32_t example_prompt_tokens(const struct example *example) {
    int32_t shortest = example->sample_count ? INT32_MAX : 0;
    for (int i = 0; i < example->sample_count; i++)
        shortest = (int32_t)smaller(shortest, prompt_tokens_of(&example->samples[i]));
    return shortest;
}

int32_t example_longest_sample(const struct example *example) {
    int32_t longest = 0;
    for (int i = 0; i < example->sample_count; i++)
        longest = (int32_t)larger(longest, (int64_t)example->samples[i].tokens.count);
    return longest;
}

// Removes tokens [start, end), with any span that has no others.
static void remove_tokens(struct sample *sample, int32_t start, int32_t end) {
    struct sample kept = {0};
    for (size_t i = 0; i < sample->spans.count; i++) {
        struct span span = sample->spans.items[i];
        int32_t first = (int32_t)kept.tokens.count;
        for (int32_t at = span.start; at < span.end; at++)
            if (at < start || at >= end)
                ARRAY_PUSH(&kept.tokens, sample->tokens.items[at]);
        if ((int32_t)kept.tokens.count > first)
            ARRAY_PUSH(&kept.spans, (struct span){first, (int32_t)kept.tokens.count, span.trained,
                                                  span.version});
    }
    sample_free(sample);
    *sample = kept;
}

void example_truncate(struct example *example, const struct tokenizer *tokenizer, enum row_use use,
                      int32_t max_tokens, int32_t prompt_tokens) {
    int32_t excess = example_longest_sample(example) - max_tokens;
    int32_t lost = (int32_t)smaller(excess, example_prompt_tokens(example) - prompt_tokens);
    for (int i = 0; i < example->sample_count; i++) {
        struct sample *sample = &example->samples[i];
        if (use == USE_SFT)
            lost = (int32_t)smaller((int64_t)sample->tokens.count - max_tokens,
                                    prompt_tokens_of(sample) - prompt_tokens);
        // Models that expect a start token go astray without it.
        int32_t start =
            prompt_tokens > 1 && sample->tokens.items[0] == tokenizer_start_token(tokenizer);
        if (lost > 0)
            remove_tokens(sample, start, start + lost);
        int32_t count = (int32_t)sample->tokens.count, keeps_end = use == USE_REWARD;
        if (count > max_tokens)
            remove_tokens(sample, max_tokens - keeps_end, count - keeps_end);
    }
}

bool dataset_reward_sample(const struct tokenizer *tokenizer, const json_t *prompt,
                           const char *completion, size_t completion_bytes, int32_t max_tokens,
                           struct sample *sample, struct error *error) {
    json_t *text = json_stringn_nocheck(completion_bytes ? completion : "", completion_bytes);
    struct row row = {.prompt = json_incref((json_t *)prompt), .completion_count = 1};
    if (json_is_array(prompt) && !chat_has_template(tokenizer)) {
        json_t *open = json_copy(row.prompt);
        if (!row_is_unfinished(open))
            json_array_append_new(open, json_pack("{ss}", "content", ""));
        json_decref(row.prompt);
        row.prompt = row_plain_text(open);
        json_decref(open);
    }
    row.completions[0] =
        json_is_array(row.prompt) ? row_turn("assistant", text) : json_incref(text);
    struct example example = {0};
    // Whatever the policy writes is scored, so nothing that the template leaves out is an error.
    struct encoder encoder = {.tokenizer = tokenizer,
                              .rules = &(struct row_rules){.use = USE_REWARD, .lenient = true},
                              .row = &row,
                              .example = &example,
                              .error = error};
    row.unfinished = row_is_unfinished(row.prompt);
    bool ok = encode_row(&encoder);
    if (ok)
        example_truncate(&example, tokenizer, USE_REWARD, max_tokens, max_tokens / 2);
    *sample = ok ? sample_copy(&example.samples[0]) : (struct sample){0};
    example_free(&example);
    row_free(&row);
    json_decref(text);
    return ok;
}

// Records finished turns, and finds the one that a request extends.
//
// Callers do not send a reply back as they got it: they respace its JSON, trim its text and drop
// its reasoning. So messages are compared by digests that leave all that out.
#include <xxhash.h>

#include "common/base/random.h"
#include "common/base/text.h"
#include "coordinator/data/messages.h"
#include "coordinator/episodes/state.h"
#include "coordinator/text/message.h"
#include "coordinator/text/utf8.h"

static uint64_t digest_json(uint64_t seed, const json_t *value) {
    if (json_is_string(value))
        return XXH3_64bits_withSeed(json_string_value(value), json_string_length(value), seed);
    if (json_is_number(value)) // JavaScript writes 1.0 as 1
        return XXH3_64bits_withSeed(&(double){json_number_value(value)}, sizeof(double), ~seed);
    uint64_t digest = random_bits(seed, value ? json_typeof(value) : JSON_NULL);
    for (size_t i = 0; i < json_array_size(value); i++)
        digest = digest_json(digest, json_array_get(value, i));
    const char *key;
    json_t *member;
    json_object_foreach((json_t *)value, key, member) { // a sum, so their order is left out
        digest += digest_json(XXH3_64bits_withSeed(key, strlen(key), seed), member);
    }
    return digest;
}

// 0 for a text that is blank.
static uint64_t digest_trimmed(const char *text, size_t start, size_t end) {
    start = utf8_skip_space(text, start, end);
    end = utf8_trim_space(text, start, end);
    return start == end ? 0 : XXH3_64bits(text + start, end - start);
}

struct reply_digests {
    uint64_t content, reasoning;
};

// The reasoning is in its own member, or in the content.
static struct reply_digests digest_reply(const json_t *message) {
    json_t *content = message_text(message), *reasoning = message_reasoning(message);
    const char *text = json_string_value(content), *close = strstr(text, THINK_CLOSE);
    size_t bytes = json_string_length(content), start = utf8_skip_space(text, 0, bytes);
    struct reply_digests digests = {0};
    if (reasoning) {
        digests.reasoning =
            digest_trimmed(json_string_value(reasoning), 0, json_string_length(reasoning));
    } else if (close && text_starts_with(text + start, THINK_OPEN)) {
        digests.reasoning = digest_trimmed(text, start + strlen(THINK_OPEN), close - text);
        start = close - text + strlen(THINK_CLOSE);
    }
    digests.content = digest_trimmed(text, start, bytes);
    json_decref(content);
    return digests;
}

static uint64_t digest_message(uint64_t digest, const json_t *message) {
    digest = digest_json(digest, json_object_get(message, "role"));
    if (!message_has_role(message, "assistant")) {
        json_t *text = message_text(message);
        digest = digest_json(digest, json_object_get(message, "name"));
        digest = digest_json(
            digest, message_has_text(message) ? text : json_object_get(message, "content"));
        json_decref(text);
        return digest;
    }
    digest = random_bits(digest, digest_reply(message).content);
    const json_t *calls = json_object_get(message, "tool_calls");
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *function = json_object_get(json_array_get(calls, i), "function");
        json_t *arguments = structure_read(json_object_get(function, "arguments"));
        digest = digest_json(digest_json(digest, json_object_get(function, "name")), arguments);
        json_decref(arguments);
    }
    return digest;
}

// Item i is the digest of the variables and the first i messages. The caller frees the array.
static uint64_t *digest_prefixes(const json_t *messages, const json_t *variables) {
    uint64_t *digests = NEW(uint64_t, json_array_size(messages) + 1);
    digests[0] = digest_json(0, variables);
    for (size_t i = 0; i < json_array_size(messages); i++)
        digests[i + 1] = digest_message(digests[i], json_array_get(messages, i));
    return digests;
}

static const json_t *first_call_id(const json_t *message) {
    return json_object_get(json_array_get(json_object_get(message, "tool_calls"), 0), "id");
}

// Turns may differ in nothing but their reasoning, and then the calls' ids tell which one is meant.
// Returns how many agree, or NONE if the caller has given other reasoning than was sampled.
static int64_t agreement(const json_t *recorded, const json_t *given) {
    int64_t agreed = 0;
    for (size_t i = 0; i < json_array_size(recorded); i++) {
        const json_t *ours = json_array_get(recorded, i), *theirs = json_array_get(given, i);
        if (!message_has_role(ours, "assistant"))
            continue;
        uint64_t reasoning = digest_reply(theirs).reasoning;
        if (reasoning && reasoning != digest_reply(ours).reasoning)
            return NONE;
        agreed += json_equal(first_call_id(ours), first_call_id(theirs));
    }
    return agreed;
}

struct match {
    const struct record *record;
    int64_t merit;
};

// Of equals, the one with the lowest key, whichever finished first.
static void offer(struct match *best, const struct record *record, int64_t merit) {
    if (!best->record || merit > best->merit ||
        (merit == best->merit && record->key < best->record->key))
        *best = (struct match){record, merit};
}

const struct record *history_match_messages(const struct episode *episode, const json_t *messages,
                                            const json_t *variables) {
    if (!episode->records.count)
        return NULL;
    uint64_t *digests = digest_prefixes(messages, variables);
    struct match best = {0};
    for (size_t i = episode->records.count; i-- > 0;) { // the longest is mostly the newest
        const struct record *record = episode->records.items[i];
        size_t count = json_array_size(record->messages);
        if (!count || count >= json_array_size(messages) || record->digest != digests[count] ||
            (best.record && count < json_array_size(best.record->messages)))
            continue;
        int64_t agreed = agreement(record->messages, messages);
        if (agreed != NONE)
            offer(&best, record, ((int64_t)count << 32) + agreed);
    }
    free(digests);
    return best.record;
}

const struct record *history_match_text(const struct episode *episode, const json_t *text) {
    struct match best = {0};
    for (size_t i = 0; i < episode->records.count; i++) {
        const struct record *record = episode->records.items[i];
        if (record->text_bytes && record->text_bytes <= json_string_length(text) &&
            record->digest == XXH3_64bits(json_string_value(text), record->text_bytes))
            offer(&best, record, record->length);
    }
    return best.record;
}

const struct record *history_match_ids(const struct episode *episode, const int32_t *ids,
                                       size_t count) {
    struct match best = {0};
    for (size_t i = 0; i < episode->records.count; i++) {
        const struct record *record = episode->records.items[i];
        if ((size_t)record->length <= count &&
            record->ids_digest == XXH3_64bits(ids, record->length * sizeof *ids))
            offer(&best, record, record->length);
    }
    return best.record;
}

void record_copy_ids(const struct record *record, int32_t *ids) {
    for (; record; record = record->parent) {
        int32_t *at = ids + (record->parent ? record->parent->length : 0);
        for (size_t i = 0; i < record->context.count; i++)
            *at++ = record->context.items[i];
        for (size_t i = 0; i < record->tokens.count; i++)
            *at++ = record->tokens.items[i].actual.token;
    }
}

static void add_conversation(struct record *record, const struct prompt *prompt, json_t *reply) {
    json_t *messages = record->messages = json_copy(prompt->messages);
    reply = json_deep_copy(reply);
    if (prompt->continues) {
        size_t last = json_array_size(messages) - 1;
        json_t *start = message_text(json_array_get(messages, last));
        struct buffer text = {0};
        string_append(&text, start);
        string_append(&text, json_object_get(reply, "content"));
        json_object_set_new(reply, "content", string_from_buffer(&text));
        json_object_update_missing(reply, json_array_get(messages, last));
        json_array_remove(messages, last);
        json_decref(start);
    }
    json_array_append_new(messages, reply);
    uint64_t *digests = digest_prefixes(messages, prompt->variables);
    record->digest = digests[json_array_size(messages)];
    free(digests);
}

// A text extends a turn only if it has all of it, since the model will see all of it.
static void add_text(struct record *record, const json_t *prompt,
                     const struct turn_decoder *decoder, const int32_t *sampled) {
    struct buffer text = {0};
    string_append(&text, prompt);
    if (decoder->has_hidden)
        tokenizer_decode(decoder->options.tokenizer, sampled, record->tokens.count,
                         DECODE_KEEP_SPECIAL, &text);
    else
        buffer_append(&text, decoder->text.data, decoder->text.bytes);
    record->text_bytes = text.bytes;
    record->digest = XXH3_64bits(text.data, text.bytes);
    buffer_free(&text);
}

static void count_turn(struct episode_counts *counts, const struct choice *choice) {
    counts->turns++;
    counts->tool_calls += (int32_t)json_array_size(json_object_get(choice->message, "tool_calls"));
    counts->malformed_turns += choice->malformed != NULL;
    counts->sampled_tokens += (int64_t)choice->tokens.count;
    counts->cached_tokens += choice->cached_tokens;
}

void history_add(struct running *running, int32_t index) {
    const struct exchange *exchange = &running->exchange;
    const struct choice *choice = &exchange->choices[index];
    const struct prompt *prompt = &running->prompt;
    const struct record *parent = prompt->parent;
    size_t start = parent ? parent->length : 0, end = exchange->prompt.count;
    struct record *record = NEW(struct record, 1);
    *record = (struct record){.parent = parent,
                              .key = random_bits(exchange->key, index),
                              .finish = choice->finish,
                              .worker = choice->worker,
                              .turns = parent ? parent->turns + 1 : 1,
                              .length = (int32_t)(end + choice->tokens.count),
                              .prompt_tokens = parent ? parent->prompt_tokens : (int32_t)end};
    ARRAY_APPEND(&record->context, exchange->prompt.items + start, end - start);
    ARRAY_APPEND(&record->tokens, choice->tokens.items, choice->tokens.count);

    int32_t *ids = NEW(int32_t, record->length);
    record_copy_ids(record, ids);
    record->ids_digest = XXH3_64bits(ids, record->length * sizeof *ids);
    if (prompt->messages) {
        add_conversation(record, prompt, choice->message);
        size_t before = json_array_size(record->messages) - 1;
        bool inherits = parent && parent->messages && parent->prompt_messages < before;
        record->prompt_messages = inherits ? parent->prompt_messages : before;
    } else if (prompt->text) {
        add_text(record, prompt->text, &running->decoders[index], ids + end);
    }
    free(ids);
    ARRAY_PUSH(&running->episode->records, record);
    count_turn(&running->episode->counts, choice);
}

void record_free(struct record *record) {
    ARRAY_FREE(&record->context);
    ARRAY_FREE(&record->tokens);
    json_decref(record->messages);
    free(record);
}

// Encoding and decoding, against transformers' stored results.
#include <pthread.h>
#include <zlib.h>

#include "tests/text/fixtures.h"

static const char *const styles[] = {"gpt2",   "opt",    "qwen2",  "llama3",  "bloom",
                                     "digits", "splits", "llama2", "mistral", "unknowns"};

static json_int_t integer_at(const json_t *list, size_t index) {
    return json_integer_value(json_array_get(list, index));
}

static void encode(const struct tokenizer *tokenizer, const json_t *text, unsigned flags,
                   struct encoding *encoding) {
    struct error error;
    assert_ok(tokenizer_encode(tokenizer, json_string_value(text), json_string_length(text), flags,
                               encoding, &error));
}

static void check_ids(const struct tokenizer *tokenizer, const char *style, const json_t *results) {
    json_t *texts = fixture_json("texts.json");
    struct encoding encoding = {0};
    for (size_t index = 0; index < json_array_size(texts); index++) {
        const json_t *ids = json_array_get(json_object_get(results, "ids"), index);
        encode(tokenizer, json_array_get(texts, index), ENCODE_ADD_SPECIAL | ENCODE_OFFSETS,
               &encoding);
        bool equal = encoding.ids.count == json_array_size(ids) &&
                     encoding.offsets.count == encoding.ids.count;
        for (size_t at = 0; equal && at < encoding.ids.count; at++)
            equal = encoding.ids.items[at] == integer_at(ids, at) &&
                    (at == 0 || encoding.offsets.items[at - 1] <= encoding.offsets.items[at]);
        cr_expect(equal, "%s, text %zu", style, index);
        encode(tokenizer, json_array_get(texts, index), ENCODE_PLAIN, &encoding);
        cr_expect_eq(encoding.ids.count +
                         json_integer_value(json_object_get(results, "added_to_each")),
                     json_array_size(ids));
    }
    encoding_free(&encoding);
    json_decref(texts);
}

static void check_decoded(const struct tokenizer *tokenizer, const char *style,
                          const json_t *results) {
    const json_t *rows = json_object_get(results, "decoded");
    for (size_t index = 0; index < json_array_size(rows); index++) {
        const json_t *row = json_array_get(rows, index), *list = json_array_get(row, 0);
        int32_t *ids = NEW(int32_t, json_array_size(list));
        for (size_t at = 0; at < json_array_size(list); at++)
            ids[at] = (int32_t)integer_at(list, at);
        for (size_t skips = 0; skips < 2; skips++) {
            struct buffer text = {0};
            tokenizer_decode(tokenizer, ids, json_array_size(list),
                             skips ? DECODE_SKIP_SPECIAL : DECODE_KEEP_SPECIAL, &text);
            const json_t *expected = json_array_get(row, 1 + skips);
            cr_expect(text.bytes == json_string_length(expected) &&
                          memcmp(text.data, json_string_value(expected), text.bytes) == 0,
                      "%s, row %zu: \"%s\" is not \"%s\"", style, index, text.data,
                      json_string_value(expected));
            buffer_free(&text);
        }
        free(ids);
    }
}

static void check_style(const struct tokenizer *tokenizer, const char *style) {
    json_t *results = fixture_json(formatted("tokenizers/%s/results.json", style));
    cr_expect_eq(tokenizer_size(tokenizer), json_integer_value(json_object_get(results, "size")),
                 "%s", style);
    cr_expect_eq(tokenizer_end_token(tokenizer),
                 json_integer_value(json_object_get(results, "end")), "%s", style);
    check_ids(tokenizer, style, results);
    check_decoded(tokenizer, style, results);
    json_decref(results);
}

Test(tokenizer, equals_transformers_before_and_after_saving) {
    uint64_t digests[COUNT_OF(styles)];
    for (size_t index = 0; index < COUNT_OF(styles); index++) {
        struct error error;
        struct tokenizer *tokenizer = must_open(fixture_folder(styles[index]), NULL);
        check_style(tokenizer, styles[index]);
        const char *folder = scratch_path(styles[index]);
        assert_ok(folder_make(folder, &error) && tokenizer_save(tokenizer, folder, &error));
        struct tokenizer *saved = must_open(folder, NULL);
        check_style(saved, styles[index]);
        digests[index] = tokenizer_digest(tokenizer);
        cr_expect_eq(tokenizer_digest(saved), digests[index], "%s", styles[index]);
        for (size_t other = 0; other < index; other++)
            cr_expect_neq(digests[other], digests[index]);
        tokenizer_close(saved);
        tokenizer_close(tokenizer);
    }
}

Test(tokenizer, offsets_refer_to_the_text_before_it_is_normalized) {
    static const struct {
        const char *style, *text, *token;
        int32_t offset;
    } cases[] = {
        {"qwen2", "e\xcc\x81 e\xcc\x81<|im_end|>", "<|im_end|>", 7},
        {"qwen2", "e\xcc\x81 zoe\xcc\x88", "zo\xc3\xab", 4},
        {"llama2", "a b c\x02", "<0x02>", 5},
        {"mistral", "a b  <left>", "<left>", 3},
        {"splits", "a b", "</s>", 3},
    };
    for (size_t index = 0; index < COUNT_OF(cases); index++) {
        struct tokenizer *tokenizer = must_open(fixture_folder(cases[index].style), NULL);
        struct encoding encoding = {0};
        json_t *text = json_string(cases[index].text);
        encode(tokenizer, text, ENCODE_ADD_SPECIAL | ENCODE_OFFSETS, &encoding);
        cr_expect_eq(encoding.ids.items[encoding.ids.count - 1],
                     tokenizer_find(tokenizer, cases[index].token), "case %zu", index);
        cr_expect_eq(encoding.offsets.items[encoding.ids.count - 1], cases[index].offset,
                     "case %zu", index);
        json_decref(text);
        encoding_free(&encoding);
        tokenizer_close(tokenizer);
    }
}

Test(tokenizer, refuses_text_that_is_not_utf8) {
    struct error error;
    struct tokenizer *tokenizer = must_open(fixture_folder("gpt2"), NULL);
    struct encoding encoding = {0};
    static const char *const texts[] = {"ab\xe9z", "ab\xc0\x80", "ab\xed\xa0\x80", "ab\xf0\x9f"};
    for (size_t index = 0; index < COUNT_OF(texts); index++)
        assert_refused(
            tokenizer_encode(tokenizer, texts[index], strlen(texts[index]), 0, &encoding, &error),
            "not valid UTF-8 at byte 3");
    tokenizer_close(tokenizer);
}

// Anything quadratic would take hours over these.
Test(tokenizer, long_words_and_runs_come_back_whole) {
    struct tokenizer *tokenizer = must_open(fixture_folder("qwen2"), NULL);
    static const char *const units[] = {"hello", " ", " \n", "\xcc\x96\xcc\x85", "<thin"};
    for (size_t index = 0; index < COUNT_OF(units); index++) {
        json_t *text = json_string(repeated(units[index], 300000));
        struct encoding encoding = {0};
        struct buffer decoded = {0};
        encode(tokenizer, text, ENCODE_PLAIN, &encoding);
        tokenizer_decode(tokenizer, encoding.ids.items, encoding.ids.count, DECODE_KEEP_SPECIAL,
                         &decoded);
        cr_expect_eq(decoded.bytes, json_string_length(text));
        buffer_free(&decoded);
        encoding_free(&encoding);
        json_decref(text);
    }
    tokenizer_close(tokenizer);
}

struct worker {
    const struct tokenizer *tokenizer;
    const json_t *messages;
    uLong digest;
};

static void *encode_chats(void *argument) {
    struct worker *worker = argument;
    struct chat_encoding encoding = {0};
    struct error error;
    struct chat_request request = {.messages = worker->messages};
    for (int round = 0; round < 300 && chat_encode(worker->tokenizer, &request, &encoding, &error);
         round++)
        worker->digest = crc32(worker->digest, (const Bytef *)encoding.ids.items,
                               encoding.ids.count * sizeof(int32_t));
    chat_encoding_free(&encoding);
    return NULL;
}

Test(tokenizer, serves_several_threads) {
    struct tokenizer_overrides overrides = {
        .chat_template =
            "{% for m in messages[:] %}{{ m.role + m.content + eos_token }}{% endfor %}"};
    struct tokenizer *tokenizer = must_open(fixture_folder("qwen2"), &overrides);
    json_t *messages = json_pack("[{ssss}{ssss}]", "role", "user", "content", "cafe\xcc\x81 12",
                                 "role", "assistant", "content", "the cat");
    struct worker alone = {tokenizer, messages, 0}, workers[] = {alone, alone, alone};
    encode_chats(&alone);
    cr_assert_neq(alone.digest, 0);
    pthread_t threads[COUNT_OF(workers)];
    for (size_t index = 0; index < COUNT_OF(workers); index++)
        cr_assert_eq(pthread_create(&threads[index], NULL, encode_chats, &workers[index]), 0);
    for (size_t index = 0; index < COUNT_OF(workers); index++) {
        pthread_join(threads[index], NULL);
        cr_expect_eq(workers[index].digest, alone.digest);
    }
    json_decref(messages);
    tokenizer_close(tokenizer);
}

// `expected` is the count and the CRC-32 of the ids of every line, or of every value on the lines.
static void check_data_file(const struct tokenizer *tokenizer, const char *name,
                            const json_t *expected) {
    gzFile file = gzopen(test_data_path(name), "rb");
    cr_assert(file, "%s", name);
    struct encoding encoding = {0};
    json_int_t count = 0;
    uLong digest = 0;
    for (char line[1 << 16]; gzgets(file, line, sizeof line);) {
        json_t *row = strstr(name, ".jsonl")
                          ? json_loads(line, 0, NULL)
                          : json_pack("{ss%}", "text", line, strcspn(line, "\n"));
        const char *key;
        json_t *text;
        json_object_foreach(row, key, text) {
            encode(tokenizer, text, ENCODE_ADD_SPECIAL, &encoding);
            count += (json_int_t)encoding.ids.count;
            digest = crc32(digest, (const Bytef *)encoding.ids.items,
                           encoding.ids.count * sizeof(int32_t));
        }
        json_decref(row);
    }
    cr_expect_eq(count, integer_at(expected, 0), "%s", name);
    cr_expect_eq((json_int_t)digest, integer_at(expected, 1), "%s", name);
    encoding_free(&encoding);
    gzclose(file);
}

Test(tokenizer, real_tokenizers_equal_transformers_on_public_data) {
    test_data_path("");
    json_t *digests = fixture_json("data.json"), *files, *expected;
    const char *folder, *name;
    json_object_foreach(digests, folder, files) {
        struct tokenizer *tokenizer = must_open(test_data_path(folder), NULL);
        json_object_foreach(files, name, expected) check_data_file(tokenizer, name, expected);
        tokenizer_close(tokenizer);
    }
    json_decref(digests);
}

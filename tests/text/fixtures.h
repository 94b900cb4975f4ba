// The stored tokenizers and results that the text tests share.
#pragma once

#include "common/base/file.h"
#include "coordinator/text/chat.h"
#include "tests/support/support.h"

static inline const char *fixture_folder(const char *name) {
    return source_path(formatted("tests/fixtures/text/tokenizers/%s", name));
}

static inline json_t *fixture_json(const char *name) {
    struct error error;
    json_t *value = file_read_json(source_path(formatted("tests/fixtures/text/%s", name)), 1 << 20,
                                   JSON_ALLOW_NUL, &error);
    assert_ok(value);
    return value;
}

static inline struct tokenizer *must_open(const char *folder,
                                          const struct tokenizer_overrides *overrides) {
    struct error error;
    struct tokenizer *tokenizer = tokenizer_open(folder, overrides, &error);
    assert_ok(tokenizer);
    return tokenizer;
}

// Lasts until the test ends.
static inline const char *repeated(const char *text, size_t count) {
    struct buffer buffer = {0};
    for (size_t index = 0; index < count; index++)
        buffer_append(&buffer, text, strlen(text));
    const char *result = formatted("%s", buffer.data);
    buffer_free(&buffer);
    return result;
}

// Byte-pair encoding.
#include "coordinator/text/bpe.h"

#include <string.h>

#include "coordinator/text/utf8.h"

// The slot that holds the pair, or the empty one where it belongs.
static struct merge *find_merge(const struct bpe *bpe, int32_t left, int32_t right) {
    uint64_t pair = (uint64_t)left << 32 | (uint32_t)right;
    for (size_t index = pair * 0x9e3779b97f4a7c15ULL >> 36;; index++) {
        struct merge *slot = &bpe->slots[index & (bpe->slot_count - 1)];
        if (slot->rank == 0 || (slot->left == left && slot->right == right))
            return slot;
    }
}

// A merge is written "left right" or ["left", "right"].
static bool add_merge(struct bpe *bpe, const json_t *entry, struct buffer *name,
                      struct error *error) {
    const char *left = json_string_value(json_is_array(entry) ? json_array_get(entry, 0) : entry);
    const char *right = json_string_value(json_array_get(entry, 1));
    size_t left_bytes = left ? strlen(left) : 0;
    if (left && json_is_string(entry) && strchr(left, ' ')) {
        left_bytes = strcspn(left, " ");
        right = left + left_bytes + 1;
    }
    int32_t rank = (int32_t)bpe->merges.count + 1;
    if (!left || !right)
        return error_set(error, "merge %d is not a pair of tokens", rank);
    name->bytes = 0;
    buffer_append(name, left, left_bytes);
    buffer_append(name, right, strlen(right));
    struct merge merge = {vocabulary_find_in_model(bpe->vocabulary, left, left_bytes),
                          vocabulary_find_in_model(bpe->vocabulary, right, strlen(right)),
                          vocabulary_find_in_model(bpe->vocabulary, name->data, name->bytes), rank};
    if (merge.left == TOKEN_NONE || merge.right == TOKEN_NONE || merge.merged == TOKEN_NONE) {
        error_set(error,
                  "merge %d, of \"%.*s\" and \"%s\", needs a token that the vocabulary lacks", rank,
                  (int)left_bytes, left, right);
        return error_hint(error, "the vocabulary and the merges must come from the same model");
    }
    ARRAY_PUSH(&bpe->merges, merge);
    *find_merge(bpe, merge.left, merge.right) = merge;
    return true;
}

static bool load_options(struct bpe *bpe, const json_t *model, bool byte_level,
                         struct error *error) {
    static const char *const unsupported[] = {"dropout", "continuing_subword_prefix",
                                              "end_of_word_suffix"};
    for (size_t index = 0; index < COUNT_OF(unsupported); index++) {
        const json_t *value = json_object_get(model, unsupported[index]);
        if (json_string_length(value) > 0 || json_number_value(value) != 0)
            return error_set(error, "model.%s is not supported", unsupported[index]);
    }
    struct bpe_options *options = &bpe->options;
    const char *unknown = json_string_value(json_object_get(model, "unk_token"));
    options->unknown =
        unknown ? vocabulary_find_in_model(bpe->vocabulary, unknown, strlen(unknown)) : TOKEN_NONE;
    options->byte_level = byte_level;
    options->fuse_unknown = json_is_true(json_object_get(model, "fuse_unk"));
    options->ignore_merges = json_is_true(json_object_get(model, "ignore_merges"));
    bool byte_fallback = json_is_true(json_object_get(model, "byte_fallback"));
    for (int byte = 0; byte < 256; byte++) {
        struct buffer name = {0};
        if (byte_level)
            utf8_append(&name, vocabulary_byte_character(byte));
        else
            buffer_printf(&name, "<0x%02X>", byte);
        options->byte_tokens[byte] =
            byte_level || byte_fallback
                ? vocabulary_find_in_model(bpe->vocabulary, name.data, name.bytes)
                : TOKEN_NONE;
        buffer_free(&name);
    }
    return true;
}

bool bpe_load(struct bpe *bpe, const json_t *model, const struct vocabulary *vocabulary,
              bool byte_level, struct error *error) {
    bpe->vocabulary = vocabulary;
    const json_t *merges = json_object_get(model, "merges");
    if (!json_is_array(merges) || json_array_size(merges) > TOKENIZER_MAX_TOKENS)
        return error_set(error, "the merges must be a list of at most %d", TOKENIZER_MAX_TOKENS);
    bpe->slot_count = 16;
    while (bpe->slot_count < 2 * json_array_size(merges))
        bpe->slot_count *= 2;
    bpe->slots = NEW(struct merge, bpe->slot_count);
    struct buffer name = {0};
    bool ok = load_options(bpe, model, byte_level, error);
    for (size_t index = 0; ok && index < json_array_size(merges); index++)
        ok = add_merge(bpe, json_array_get(merges, index), &name, error);
    buffer_free(&name);
    return ok;
}

void bpe_free(struct bpe *bpe) {
    ARRAY_FREE(&bpe->merges);
    free(bpe->slots);
}

static void add_symbol(struct bpe_scratch *scratch, int32_t id, size_t start) {
    int32_t index = (int32_t)scratch->symbols.count;
    ARRAY_PUSH(&scratch->symbols, (struct symbol){id, (int32_t)start, index - 1, index + 1, 0, 0});
}

// Splits the word into bytes, or into characters with bytes for those that have no token.
static void split_word(const struct bpe *bpe, struct piece word, struct bpe_scratch *scratch) {
    const struct bpe_options *options = &bpe->options;
    const uint8_t *bytes = (const uint8_t *)word.text;
    bool after_unknown = false;
    for (size_t start = 0, end = 0; start < word.bytes; start = end) {
        int32_t id;
        if (options->byte_level) {
            id = options->byte_tokens[bytes[end++]];
        } else {
            utf8_next(word.text, &end);
            id = vocabulary_find_in_model(bpe->vocabulary, word.text + start, end - start);
        }
        bool has_bytes = id == TOKEN_NONE;
        for (size_t at = start; has_bytes && at < end; at++)
            has_bytes = options->byte_tokens[bytes[at]] != TOKEN_NONE;
        if (id != TOKEN_NONE)
            add_symbol(scratch, id, start);
        else if (has_bytes)
            for (size_t at = start; at < end; at++)
                add_symbol(scratch, options->byte_tokens[bytes[at]], at);
        else if (options->unknown != TOKEN_NONE && !(options->fuse_unknown && after_unknown))
            add_symbol(scratch, options->unknown, start);
        after_unknown = id == TOKEN_NONE && !has_bytes;
    }
}

// The queue is a binary heap of rank << 32 | symbol, so equal ranks merge from the left.
static void queue_push(struct bpe_scratch *scratch, uint64_t entry) {
    ARRAY_PUSH(&scratch->queue, entry);
    uint64_t *heap = scratch->queue.items;
    size_t at = scratch->queue.count - 1;
    for (; at > 0 && heap[(at - 1) / 2] > entry; at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = entry;
}

static uint64_t queue_pop(struct bpe_scratch *scratch) {
    uint64_t *heap = scratch->queue.items;
    size_t count = --scratch->queue.count, at = 0;
    uint64_t least = heap[0], last = heap[count];
    for (size_t child = 1; child < count; at = child, child = 2 * at + 1) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (heap[child] >= last)
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return least;
}

// Looks up the merge of a symbol with the next one. Its earlier entries in the queue go stale.
static void consider(const struct bpe *bpe, struct bpe_scratch *scratch, int32_t index) {
    struct symbol *symbols = scratch->symbols.items, *symbol = &symbols[index];
    symbol->rank = 0;
    if (symbol->next < 0)
        return;
    const struct merge *merge = find_merge(bpe, symbol->id, symbols[symbol->next].id);
    symbol->rank = merge->rank;
    symbol->merged = merge->merged;
    if (merge->rank)
        queue_push(scratch, (uint64_t)merge->rank << 32 | (uint32_t)index);
}

static void merge_symbols(const struct bpe *bpe, struct bpe_scratch *scratch) {
    struct symbol *symbols = scratch->symbols.items;
    symbols[scratch->symbols.count - 1].next = -1;
    for (size_t index = 0; index < scratch->symbols.count; index++)
        consider(bpe, scratch, (int32_t)index);
    while (scratch->queue.count > 0) {
        uint64_t entry = queue_pop(scratch);
        int32_t index = (int32_t)(uint32_t)entry;
        struct symbol *left = &symbols[index];
        if (left->rank != (int32_t)(entry >> 32))
            continue;
        struct symbol *right = &symbols[left->next];
        right->rank = 0;
        left->id = left->merged;
        left->next = right->next;
        if (left->next >= 0)
            symbols[left->next].previous = index;
        if (left->previous >= 0)
            consider(bpe, scratch, left->previous);
        consider(bpe, scratch, index);
    }
}

static int32_t find_whole_word(const struct bpe *bpe, struct piece word, struct buffer *spelling) {
    if (!bpe->options.byte_level)
        return vocabulary_find_in_model(bpe->vocabulary, word.text, word.bytes);
    spelling->bytes = 0;
    for (size_t at = 0; at < word.bytes; at++)
        utf8_append(spelling, vocabulary_byte_character(word.text[at]));
    return vocabulary_find_in_model(bpe->vocabulary, spelling->data, spelling->bytes);
}

void bpe_encode(const struct bpe *bpe, struct piece word, struct bpe_scratch *scratch,
                struct encoding *encoding) {
    scratch->symbols.count = 0;
    int32_t whole =
        bpe->options.ignore_merges ? find_whole_word(bpe, word, &scratch->spelling) : TOKEN_NONE;
    if (whole != TOKEN_NONE)
        add_symbol(scratch, whole, 0);
    else
        split_word(bpe, word, scratch);
    if (scratch->symbols.count == 0)
        return;
    merge_symbols(bpe, scratch);
    const struct symbol *symbols = scratch->symbols.items;
    for (int32_t index = 0; index >= 0; index = symbols[index].next) {
        ARRAY_PUSH(&encoding->ids, symbols[index].id);
        if (word.origins)
            ARRAY_PUSH(&encoding->offsets, word.origins[symbols[index].start]);
    }
}

void bpe_scratch_free(struct bpe_scratch *scratch) {
    ARRAY_FREE(&scratch->symbols);
    ARRAY_FREE(&scratch->queue);
    buffer_free(&scratch->spelling);
}

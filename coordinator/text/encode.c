// Text to token ids: added tokens, normalizer, added tokens again, pre-tokenizer, then merges.
//
// Each stage hands its pieces to the next as it finds them, so nothing holds a list of words.
#include "coordinator/text/parts.h"
#include "coordinator/text/utf8.h"

// A pattern's budget for one match, which stops one that backtracks without end.
enum { MATCH_STEPS = 10000000, MATCH_STEPS_PER_BYTE = 16 };

struct encoder {
    const struct tokenizer *tokenizer;
    struct encoding *encoding;
    struct error *error;
    struct rewrite rewrites[PIPELINE_MAX_STEPS];
    struct bpe_scratch scratch;
    pcre2_match_data *match;
    pcre2_match_context *limits;
};

static bool pre_tokenize(struct encoder *encoder, struct piece piece, size_t step);

// Gathers the matches and gaps of one split into pieces.
struct splitter {
    struct piece piece;
    size_t step;
    size_t start, end; // of the piece being gathered
    bool after_match;
};

static bool flush(struct encoder *encoder, struct splitter *splitter) {
    struct piece piece = piece_slice(splitter->piece, splitter->start, splitter->end);
    splitter->start = splitter->end;
    return pre_tokenize(encoder, piece, splitter->step + 1);
}

// Takes the next match or gap, which ends at `end`.
static bool gather(struct encoder *encoder, struct splitter *splitter, size_t end, bool is_match) {
    if (end == splitter->end)
        return true;
    const struct step *step = &encoder->tokenizer->pipeline.steps.items[splitter->step];
    is_match = is_match != step->invert;
    bool joins = (step->split == SPLIT_JOIN_PREVIOUS && is_match && !splitter->after_match) ||
                 (step->split == SPLIT_JOIN_NEXT && !is_match && splitter->after_match) ||
                 (step->split == SPLIT_RUNS && is_match == splitter->after_match);
    if (!joins && !flush(encoder, splitter))
        return false;
    splitter->end = end;
    splitter->after_match = is_match;
    if (step->split == SPLIT_REMOVE && is_match)
        splitter->start = end;
    return true;
}

static bool split(struct encoder *encoder, struct piece piece, size_t step) {
    const pcre2_code *pattern = encoder->tokenizer->pipeline.steps.items[step].pattern;
    struct splitter splitter = {.piece = piece, .step = step};
    while (splitter.end < piece.bytes) {
        int found =
            pcre2_match(pattern, (PCRE2_SPTR)piece.text, piece.bytes, splitter.end,
                        PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, encoder->match, encoder->limits);
        if (found == PCRE2_ERROR_NOMATCH)
            break;
        if (found < 0) {
            PCRE2_UCHAR cause[256];
            pcre2_get_error_message(found, cause, sizeof cause);
            return error_set(encoder->error, "the tokenizer's pattern cannot split the text: %s",
                             cause);
        }
        const size_t *bounds = pcre2_get_ovector_pointer(encoder->match);
        size_t start = bounds[0], end = bounds[1]; // the later steps overwrite them
        if (!gather(encoder, &splitter, start, false) || !gather(encoder, &splitter, end, true))
            return false;
    }
    return gather(encoder, &splitter, piece.bytes, false) && flush(encoder, &splitter);
}

static bool pre_tokenize(struct encoder *encoder, struct piece piece, size_t step) {
    const struct pipeline *pipeline = &encoder->tokenizer->pipeline;
    if (piece.bytes == 0)
        return true;
    for (; step < pipeline->steps.count; step++) {
        if (pipeline->steps.items[step].kind == STEP_SPLIT)
            return split(encoder, piece, step);
        piece = step_rewrite(&pipeline->steps.items[step], piece, &encoder->rewrites[step]);
    }
    bpe_encode(&encoder->tokenizer->bpe, piece, &encoder->scratch, encoder->encoding);
    return true;
}

// Emits the set's tokens, and passes what lies between them to `next`.
static bool cut_added(struct encoder *encoder, struct piece piece, const struct added_set *set,
                      bool (*next)(struct encoder *, struct piece)) {
    size_t done = 0;
    for (struct added_match match; added_find(set, piece, done, &match); done = match.end) {
        if (!next(encoder, piece_slice(piece, done, match.start)))
            return false;
        ARRAY_PUSH(&encoder->encoding->ids, match.id);
        if (piece.origins)
            ARRAY_PUSH(&encoder->encoding->offsets, piece.origins[match.start]);
    }
    return next(encoder, piece_slice(piece, done, piece.bytes));
}

static bool encode_normalized(struct encoder *encoder, struct piece piece) {
    return pre_tokenize(encoder, piece, encoder->tokenizer->pipeline.normalizer_steps);
}

static bool normalize(struct encoder *encoder, struct piece piece) {
    const struct pipeline *pipeline = &encoder->tokenizer->pipeline;
    for (size_t step = 0; piece.bytes > 0 && step < pipeline->normalizer_steps; step++)
        piece = step_rewrite(&pipeline->steps.items[step], piece, &encoder->rewrites[step]);
    return cut_added(encoder, piece, &encoder->tokenizer->added_normalized, encode_normalized);
}

static bool encode_text(const struct tokenizer *tokenizer, struct piece piece,
                        struct encoding *encoding, struct error *error) {
    struct encoder encoder = {.tokenizer = tokenizer,
                              .encoding = encoding,
                              .error = error,
                              .match = pcre2_match_data_create(1, NULL),
                              .limits = pcre2_match_context_create(NULL)};
    INVARIANT(encoder.match && encoder.limits);
    pcre2_set_match_limit(encoder.limits, MATCH_STEPS + MATCH_STEPS_PER_BYTE * piece.bytes);
    bool ok = cut_added(&encoder, piece, &tokenizer->added_raw, normalize);
    pcre2_match_context_free(encoder.limits);
    pcre2_match_data_free(encoder.match);
    bpe_scratch_free(&encoder.scratch);
    for (size_t step = 0; step < tokenizer->pipeline.steps.count; step++)
        rewrite_free(&encoder.rewrites[step]);
    return ok;
}

static void add_ends(struct encoding *encoding, unsigned flags, const int32_t *ids, size_t count,
                     size_t offset) {
    for (size_t index = 0; (flags & ENCODE_ADD_SPECIAL) && index < count; index++) {
        ARRAY_PUSH(&encoding->ids, ids[index]);
        if (flags & ENCODE_OFFSETS)
            ARRAY_PUSH(&encoding->offsets, (int32_t)offset);
    }
}

bool tokenizer_encode(const struct tokenizer *tokenizer, const char *text, size_t bytes,
                      unsigned flags, struct encoding *encoding, struct error *error) {
    encoding->ids.count = encoding->offsets.count = 0;
    if (bytes > TOKENIZER_MAX_TEXT_BYTES)
        return error_set(error, "the text has %zu bytes, and the limit is %d", bytes,
                         TOKENIZER_MAX_TEXT_BYTES);
    size_t valid = utf8_valid_bytes(text, bytes);
    if (valid < bytes) {
        error_set(error, "the text is not valid UTF-8 at byte %zu", valid + 1);
        return error_hint(error, "save the file as UTF-8");
    }
    int32_t *origins = flags & ENCODE_OFFSETS ? NEW(int32_t, bytes) : NULL;
    for (size_t at = 0; origins && at < bytes; at++)
        origins[at] = (int32_t)at;
    const struct pipeline *pipeline = &tokenizer->pipeline;
    add_ends(encoding, flags, pipeline->before.items, pipeline->before.count, 0);
    bool ok = bytes == 0 ||
              encode_text(tokenizer, (struct piece){text, bytes, origins, true}, encoding, error);
    add_ends(encoding, flags, pipeline->after.items, pipeline->after.count, bytes);
    free(origins);
    return ok;
}

void encoding_free(struct encoding *encoding) {
    ARRAY_FREE(&encoding->ids);
    ARRAY_FREE(&encoding->offsets);
}

// What tokenizer.json says to do before and after byte-pair encoding, reduced to a few kinds of
// step.
#pragma once

#include <jansson.h>

#include "common/base/memory.h"
#include "coordinator/text/pattern.h"
#include "coordinator/text/piece.h"

enum { PIPELINE_MAX_STEPS = 16, PIPELINE_MAX_TEXT_BYTES = 4096, PIPELINE_MAX_GROWTH = 9 };

enum step_kind { STEP_COMPOSE, STEP_REPLACE, STEP_PREPEND, STEP_SPLIT };

enum prepend_rule { PREPEND_ALWAYS, PREPEND_IF_ABSENT, PREPEND_IF_FIRST_AND_ABSENT };

// What becomes of the matches of a pattern.
enum split_rule { SPLIT_ISOLATE, SPLIT_REMOVE, SPLIT_JOIN_PREVIOUS, SPLIT_JOIN_NEXT, SPLIT_RUNS };

// The strings belong to the JSON that the step was read from, or are constants.
struct step {
    enum step_kind kind;
    const char *text;        // what is replaced, the prefix, or the pattern's source
    const char *replacement; // STEP_REPLACE
    enum prepend_rule prepend;
    enum split_rule split;
    bool literal, invert; // STEP_SPLIT: `text` matches itself; the gaps count as the matches
    pcre2_code *pattern;
};

// How token names turn back into text, in the order of the fields.
struct decoder {
    const char *separator; // between tokens, or NULL
    const char *from, *to; // replaced within each token, or NULL
    bool drop_in_first;    // in the first token, `from` is removed instead
    bool byte_level, byte_fallback, fused;
    const char *strip; // dropped from the start of the whole text, up to `strip_count` times
    json_int_t strip_count;
};

struct pipeline {
    ARRAY(struct step) steps;
    size_t normalizer_steps; // the first ones; the pre-tokenizer's follow
    int64_t growth;          // the most that the replacements multiply a text's length by
    bool byte_level;
    ARRAY(int32_t) before, after; // the tokens that the post-processor puts round a text
    bool has_text;                // the post-processor has placed the text
    struct decoder decoder;
};

// `description` is the whole of tokenizer.json, and must outlive the zeroed `pipeline`.
bool pipeline_load(struct pipeline *pipeline, const json_t *description, struct error *error);
void pipeline_free(struct pipeline *pipeline);

// Applies any step but a split to a piece that is not empty.
struct piece step_rewrite(const struct step *step, struct piece piece, struct rewrite *rewrite);

// What transformers' tokenizer classes know and their files leave unsaid.
#pragma once

#include <jansson.h>

#include "common/base/error.h"

struct family {
    const char *class_name, *model_types[2];
    const char *marker; // a token that tells the family when nothing else does
    const char *bos_token, *eos_token, *unk_token, *pad_token;
    bool adds_bos, composes;
    const char *pattern; // NULL for GPT-2's
};

// Either name may be NULL, and so may `vocabulary`, which is the object in vocab.json.
const struct family *family_find(const char *class_name, const char *model_type,
                                 const json_t *vocabulary);

// The tokenizer.json, still without added tokens, that vocab.json and merges.txt stand for.
json_t *family_describe(const struct family *family, json_t *vocabulary, json_t *merges,
                        bool prefix_space);

// The post-processor that puts tokens round a text. Each is an entry of added_tokens, or NULL.
json_t *family_describe_ends(const json_t *before, const json_t *after);

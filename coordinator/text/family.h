// What transformers' tokenizer classes know and their files leave unsaid.
#pragma once

#include <jansson.h>

#include "common/base/error.h"

struct family_token {
    const char *role, *content;
};

struct family {
    const char *class_name, *model_types[4];
    const char *marker; // a token that tells the family when nothing else does
    const char *bos_token, *eos_token, *unk_token, *pad_token, *mask_token;
    const struct family_token *own_tokens; // NULL, or a list that ends with a zeroed entry
    bool pads_left;
    bool has_merges_form; // Baton reads its vocab.json and merges.txt, by the fields below
    bool adds_bos, composes;
    const char *pattern; // NULL for GPT-2's
};

// The class that AutoTokenizer gives a folder with a tokenizer.json, or NULL for the generic one.
// Either name may be NULL.
const struct family *family_of_class(const char *class_name, const char *model_type,
                                     bool byte_level);

// For vocab.json, whose object is `vocabulary`. That and either name may be NULL.
const struct family *family_find(const char *class_name, const char *model_type,
                                 const json_t *vocabulary);

// The tokenizer.json, still without added tokens, that vocab.json and merges.txt stand for.
json_t *family_describe(const struct family *family, json_t *vocabulary, json_t *merges,
                        bool prefix_space);

// The post-processor that puts tokens round a text. Each is an entry of added_tokens, or NULL.
json_t *family_describe_ends(const json_t *before, const json_t *after);

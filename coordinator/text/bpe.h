// Byte-pair encoding: a word starts as bytes or characters, and neighbours merge in order of rank.
#pragma once

#include "coordinator/text/piece.h"
#include "coordinator/text/vocabulary.h"

struct merge {
    int32_t left, right, merged;
    int32_t rank; // from 1; 0 marks an empty slot
};

struct bpe_options {
    int32_t byte_tokens[256]; // the byte-level alphabet, or <0x00> to <0xFF>; TOKEN_NONE if absent
    int32_t unknown;          // or TOKEN_NONE: then what has no token is left out
    bool byte_level, fuse_unknown, ignore_merges;
};

struct bpe {
    const struct vocabulary *vocabulary;
    struct bpe_options options;
    ARRAY(struct merge) merges; // by rank
    struct merge *slots;        // the same, by pair: open addressing
    size_t slot_count;
};

// `model` is the object of that name in tokenizer.json, whose tokens `vocabulary` already holds.
bool bpe_load(struct bpe *bpe, const json_t *model, const struct vocabulary *vocabulary,
              bool byte_level, struct error *error);
void bpe_free(struct bpe *bpe);

// A token of the word being merged, in a doubly linked list.
struct symbol {
    int32_t id, start;
    int32_t previous, next; // -1 at the ends
    int32_t rank, merged;   // of its merge with the next symbol; rank 0 when there is none
};

// One thread's working memory; empty when zeroed.
struct bpe_scratch {
    ARRAY(struct symbol) symbols;
    ARRAY(uint64_t) queue;
    struct buffer spelling;
};

// Appends the word's ids, and their offsets if it has origins. Takes O(n log n).
void bpe_encode(const struct bpe *bpe, struct piece word, struct bpe_scratch *scratch,
                struct encoding *encoding);
void bpe_scratch_free(struct bpe_scratch *scratch);

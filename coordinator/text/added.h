// Finds added tokens, which are cut out of a text whole before the rest is split into words.
#pragma once

#include "coordinator/text/piece.h"

struct added_token {
    int32_t id;
    bool strip_left, strip_right; // it swallows the white space on that side
};

struct added_node {
    int32_t child, sibling; // 0 for none
    uint8_t byte;
    bool is_token;
    struct added_token token;
};

// A trie; empty when zeroed.
struct added_set {
    int32_t roots[256];
    ARRAY(struct added_node) nodes;
};

void added_insert(struct added_set *set, const char *text, size_t bytes, struct added_token token);

struct added_match {
    int32_t id;
    size_t start, end;
};

// Finds the leftmost token at or after `from`, and the longest of those that start there.
bool added_find(const struct added_set *set, struct piece piece, size_t from,
                struct added_match *match);

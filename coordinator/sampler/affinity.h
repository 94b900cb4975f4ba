// Remembers which rank has lately computed which prefix, so that a conversation's next turn can go
// to the cache that holds its earlier ones.
//
// It is only a guess, since the rank may have needed those pages for something else, and a newer
// prefix may take an older one's place here. A wrong guess costs a prefill and changes no token.
#pragma once

#include <stdint.h>

enum { AFFINITY_SLOTS = 1 << 16 };

struct affinity {
    struct affinity_slot {
        uint32_t check; // the bits of the prefix's hash that did not choose the slot; never 0
        int32_t rank;
    } slots[AFFINITY_SLOTS];
};

// Notes that `rank` holds the whole pages of these tokens.
void affinity_note(struct affinity *affinity, const int32_t *tokens, int64_t count, int32_t rank);
// The rank of the longest noted prefix of these tokens, or NONE.
int32_t affinity_find(const struct affinity *affinity, const int32_t *tokens, int64_t count);

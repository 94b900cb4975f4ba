// A table by the hash of a prefix, with one entry in each slot.
#include "coordinator/sampler/affinity.h"

#include <xxhash.h>

#include "common/job/job.h"

// `before` is the hash of all that precedes the page.
static uint64_t hash_page(uint64_t before, const int32_t *tokens, int64_t page) {
    return XXH3_64bits_withSeed(tokens + page * PAGE_TOKENS, PAGE_TOKENS * sizeof *tokens, before);
}

static uint32_t check_of(uint64_t hash) {
    return (uint32_t)(hash >> 32) | 1;
}

void affinity_note(struct affinity *affinity, const int32_t *tokens, int64_t count, int32_t rank) {
    if (count < PAGE_TOKENS)
        return;
    uint64_t hash = 0;
    for (int64_t page = 0; page < count / PAGE_TOKENS; page++)
        hash = hash_page(hash, tokens, page);
    affinity->slots[hash % AFFINITY_SLOTS] = (struct affinity_slot){check_of(hash), rank};
}

int32_t affinity_find(const struct affinity *affinity, const int32_t *tokens, int64_t count) {
    int32_t rank = NONE;
    uint64_t hash = 0;
    for (int64_t page = 0; page < count / PAGE_TOKENS; page++) {
        hash = hash_page(hash, tokens, page);
        const struct affinity_slot *slot = &affinity->slots[hash % AFFINITY_SLOTS];
        if (slot->check == check_of(hash))
            rank = slot->rank;
    }
    return rank;
}

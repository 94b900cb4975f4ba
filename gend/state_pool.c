// Slots are counted, found and evicted as pages are.
#include "gend/state_pool.h"

#include "common/job/job.h"

void state_pool_init(struct state_pool *pool, int32_t slots) {
    *pool = (struct state_pool){0};
    page_cache_init(&pool->slots, slots);
}

void state_pool_free(struct state_pool *pool) {
    page_cache_free(&pool->slots);
    ARRAY_FREE(&pool->copies_before);
    ARRAY_FREE(&pool->copies_after);
    ARRAY_FREE(&pool->unwritten);
}

static int32_t copy_to_new_slot(struct state_pool *pool, cache_copies *copies, int32_t from) {
    int32_t to = page_cache_allocate(&pool->slots);
    if (to != from)
        ARRAY_PUSH(copies, (struct cache_copy){from, to});
    return to;
}

int32_t state_pool_fork(struct state_pool *pool, int32_t slot) {
    return copy_to_new_slot(pool, &pool->copies_after, slot);
}

struct restored_state state_pool_restore(struct state_pool *pool, const struct prefix_hash *hashes,
                                         int32_t pages) {
    for (; pages > 0; pages--) {
        int32_t snapshot = page_cache_acquire(&pool->slots, hashes[pages - 1]);
        if (snapshot == NONE)
            continue;
        page_cache_release(&pool->slots, snapshot); // which makes it the last to be evicted
        bool late = pool->slots.pages[snapshot].references > 0;
        cache_copies *copies = late ? &pool->copies_after : &pool->copies_before;
        return (struct restored_state){copy_to_new_slot(pool, copies, snapshot), pages, late};
    }
    return (struct restored_state){.slot = page_cache_allocate(&pool->slots)};
}

int32_t state_pool_reserve(struct state_pool *pool, struct prefix_hash hash) {
    if (page_cache_has(&pool->slots, hash))
        return NONE;
    int32_t slot = page_cache_allocate(&pool->slots);
    page_cache_publish(&pool->slots, slot, hash);
    ARRAY_PUSH(&pool->unwritten, slot);
    return slot;
}

void state_pool_save(struct state_pool *pool, int32_t slot, struct prefix_hash hash) {
    if (page_cache_has(&pool->slots, hash))
        return;
    int32_t snapshot = copy_to_new_slot(pool, &pool->copies_before, slot);
    page_cache_publish(&pool->slots, snapshot, hash);
    page_cache_release(&pool->slots, snapshot);
}

static void hand_over(cache_copies *to, cache_copies *from) {
    ARRAY_FREE(to);
    *to = *from;
    *from = (cache_copies){0};
}

void state_pool_end_pass(struct state_pool *pool, cache_copies *before, cache_copies *after) {
    for (size_t i = 0; i < pool->unwritten.count; i++)
        page_cache_release(&pool->slots, pool->unwritten.items[i]);
    pool->unwritten.count = 0;
    hand_over(before, &pool->copies_before);
    hand_over(after, &pool->copies_after);
}

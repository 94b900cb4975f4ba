// Keeps account of the KV cache's pages: who holds each, and which prefix each whole one stands
// for.
//
// A page that has been published under its prefix's hash never changes again. It can be found
// while any sequence holds it, and afterwards until its room is needed, the longest unused first.
// So a conversation's next turn, or another prompt with the same start, computes only what is new.
//
// The cache lasts for one lease, since training takes its memory. So it never holds two versions.
#pragma once

#include "common/base/memory.h"

// Of all the tokens up to a page's end. At 128 bits, equal hashes are taken for equal tokens.
struct prefix_hash {
    uint64_t low, high;
};

// `before` is that of the previous page, or zeros for the first.
struct prefix_hash prefix_hash_next(struct prefix_hash before, const int32_t *page_tokens);

struct page {
    int32_t references;
    int32_t previous, next; // in the free list, while it has no references
    bool published;
    struct prefix_hash hash;
    int32_t next_in_bucket;
};

struct page_cache {
    int32_t count, free_count;
    // The one after the last is the head of the free list, which is circular. Pages that hold
    // nothing come first in it, and then published ones in the order of their release.
    struct page *pages;
    int32_t *buckets; // [count]: the first published page of each
};

void page_cache_init(struct page_cache *cache, int32_t count);
void page_cache_free(struct page_cache *cache);

// A page to write, with one reference. There must be a free one.
int32_t page_cache_allocate(struct page_cache *cache);
// The page of that prefix, with one more reference; or NONE.
int32_t page_cache_acquire(struct page_cache *cache, struct prefix_hash hash);
void page_cache_release(struct page_cache *cache, int32_t page);

bool page_cache_has(const struct page_cache *cache, struct prefix_hash hash);
// If that prefix has a page that no one holds, it becomes the next to be allocated.
void page_cache_forget(struct page_cache *cache, struct prefix_hash hash);

// For a page that is full, or will be before any later work reads it. A prefix that has a page
// already keeps that one.
void page_cache_publish(struct page_cache *cache, int32_t page, struct prefix_hash hash);

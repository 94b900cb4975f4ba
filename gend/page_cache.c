// Reference counts, a free list, and a hash table with chaining.
#include "gend/page_cache.h"

#include <string.h>
#include <xxhash.h>

#include "common/job/job.h"

struct prefix_hash prefix_hash_next(struct prefix_hash before, const int32_t *page_tokens) {
    struct {
        struct prefix_hash before;
        int32_t tokens[PAGE_TOKENS];
    } input = {.before = before};
    memcpy(input.tokens, page_tokens, sizeof input.tokens);
    XXH128_hash_t hash = XXH3_128bits(&input, sizeof input);
    return (struct prefix_hash){hash.low64, hash.high64};
}

static void insert_free_after(struct page_cache *cache, int32_t page, int32_t previous) {
    struct page *pages = cache->pages;
    int32_t next = pages[previous].next;
    pages[page].previous = previous;
    pages[page].next = next;
    pages[previous].next = pages[next].previous = page;
    cache->free_count++;
}

static void add_reference(struct page_cache *cache, int32_t page) {
    struct page *pages = cache->pages;
    if (pages[page].references++ > 0)
        return;
    pages[pages[page].previous].next = pages[page].next;
    pages[pages[page].next].previous = pages[page].previous;
    cache->free_count--;
}

void page_cache_init(struct page_cache *cache, int32_t count) {
    *cache = (struct page_cache){
        .count = count, .pages = NEW(struct page, count + 1), .buckets = NEW(int32_t, count)};
    cache->pages[count].previous = cache->pages[count].next = count;
    for (int32_t page = count - 1; page >= 0; page--) {
        insert_free_after(cache, page, count);
        cache->buckets[page] = NONE;
    }
}

void page_cache_free(struct page_cache *cache) {
    free(cache->pages);
    free(cache->buckets);
    *cache = (struct page_cache){0};
}

// The link that holds the prefix's page, or else the NONE at the end of its bucket.
static int32_t *find_link(const struct page_cache *cache, struct prefix_hash hash) {
    int32_t *link = &cache->buckets[hash.low % (uint64_t)cache->count];
    for (; *link != NONE; link = &cache->pages[*link].next_in_bucket) {
        struct prefix_hash other = cache->pages[*link].hash;
        if (other.low == hash.low && other.high == hash.high)
            break;
    }
    return link;
}

static void unpublish(struct page_cache *cache, int32_t page) {
    struct page *entry = &cache->pages[page];
    if (entry->published)
        *find_link(cache, entry->hash) = entry->next_in_bucket;
    entry->published = false;
}

int32_t page_cache_allocate(struct page_cache *cache) {
    INVARIANT(cache->free_count > 0);
    int32_t page = cache->pages[cache->count].next;
    unpublish(cache, page);
    add_reference(cache, page);
    return page;
}

int32_t page_cache_acquire(struct page_cache *cache, struct prefix_hash hash) {
    int32_t page = *find_link(cache, hash);
    if (page != NONE)
        add_reference(cache, page);
    return page;
}

void page_cache_release(struct page_cache *cache, int32_t page) {
    int32_t head = cache->count;
    if (--cache->pages[page].references == 0)
        insert_free_after(cache, page,
                          cache->pages[page].published ? cache->pages[head].previous : head);
}

bool page_cache_has(const struct page_cache *cache, struct prefix_hash hash) {
    return *find_link(cache, hash) != NONE;
}

void page_cache_forget(struct page_cache *cache, struct prefix_hash hash) {
    int32_t page = page_cache_acquire(cache, hash);
    if (page == NONE)
        return;
    if (cache->pages[page].references == 1)
        unpublish(cache, page);
    page_cache_release(cache, page);
}

void page_cache_publish(struct page_cache *cache, int32_t page, struct prefix_hash hash) {
    int32_t *link = find_link(cache, hash);
    if (*link != NONE)
        return;
    struct page *entry = &cache->pages[page];
    entry->published = true;
    entry->hash = hash;
    entry->next_in_bucket = NONE;
    *link = page;
}

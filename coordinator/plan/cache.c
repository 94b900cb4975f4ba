// Counts pages and slots as gend/scheduler.c takes them.
#include "coordinator/plan/cache.h"

#include <math.h>

#include "common/base/number.h"

enum { PROMPT_SNAPSHOTS = 4 }; // slots for the newest prompts' states, and their system text's

// Most samples are short of the limit, so pages leave states this much of the room however long the
// limit is.
static const double LEAST_STATE_SHARE = 0.25;

static int64_t shared_pages(const struct demand *demand) {
    return (demand->prompt_tokens - 1) / PAGE_TOKENS;
}

static int64_t own_pages(const struct demand *demand) {
    int64_t pages = divide_up(demand->prompt_tokens + demand->new_tokens, PAGE_TOKENS);
    return pages - shared_pages(demand);
}

int64_t cache_pages_for(const struct demand *demand, int64_t samples) {
    return samples * own_pages(demand) + divide_up(samples, demand->group) * shared_pages(demand);
}

double cache_samples_in(const struct demand *demand, int64_t pages) {
    int64_t group_pages = cache_pages_for(demand, demand->group);
    int64_t in_whole_groups = pages / group_pages * demand->group;
    int64_t spare_pages = larger(0, pages % group_pages - shared_pages(demand));
    return (double)in_whole_groups + (double)spare_pages / (double)own_pages(demand);
}

int64_t cache_least_pages(const struct demand *demand) {
    struct demand evaluation = demand_of_evaluation(demand);
    return larger(cache_pages_for(demand, 1), cache_pages_for(&evaluation, 1));
}

// Short of room, states and pages get it in proportion to what the samples want of each.
static int64_t count_slots(const struct demand *demand, struct cache_room room,
                           struct cache_sizes least, int64_t samples) {
    int64_t state_bytes = samples * room.slot_bytes;
    int64_t page_bytes = cache_pages_for(demand, samples) * room.page_bytes;
    double share =
        fmax((double)state_bytes / (double)(state_bytes + page_bytes), LEAST_STATE_SHARE);
    int64_t bytes = larger((int64_t)(share * (double)room.bytes), room.bytes - page_bytes);
    bytes = smaller(bytes, room.bytes - least.pages * room.page_bytes);
    int64_t useful = (demand->conversations ? 2 : 1) * samples + PROMPT_SNAPSHOTS;
    return larger(smaller(bytes / room.slot_bytes, useful), least.slots);
}

struct cache_sizes cache_divide(const struct demand *demand, struct cache_room room,
                                struct cache_sizes least, int64_t samples) {
    if (room.bytes < least.slots * room.slot_bytes + least.pages * room.page_bytes)
        return (struct cache_sizes){0};
    struct cache_sizes sizes = {.samples = samples};
    if (room.slot_bytes) {
        sizes.slots = count_slots(demand, room, least, samples);
        sizes.samples = smaller(samples, sizes.slots);
    }
    int64_t pages = (room.bytes - sizes.slots * room.slot_bytes) / room.page_bytes;
    sizes.pages = larger(smaller(pages, cache_pages_for(demand, sizes.samples)), least.pages);
    return sizes;
}

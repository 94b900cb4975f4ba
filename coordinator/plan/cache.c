// Counts pages as gend/scheduler.c takes them.
#include "coordinator/plan/cache.h"

#include "common/base/number.h"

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

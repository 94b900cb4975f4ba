// The guess at which rank holds a prefix.
#include "coordinator/sampler/affinity.h"

#include "common/job/job.h"
#include "tests/support/support.h"

Test(affinity, the_longest_noted_prefix_of_whole_pages_wins) {
    enum { TWO = 2 * PAGE_TOKENS, THREE = 3 * PAGE_TOKENS, FOUR = 4 * PAGE_TOKENS };
    static struct affinity affinity;
    int32_t tokens[FOUR];
    for (int32_t i = 0; i < FOUR; i++)
        tokens[i] = i;
    affinity_note(&affinity, tokens, PAGE_TOKENS - 1, 5);
    cr_assert_eq(affinity_find(&affinity, tokens, FOUR), NONE);

    affinity_note(&affinity, tokens, THREE + 9, 0);
    affinity_note(&affinity, tokens, PAGE_TOKENS, 7);
    cr_assert_eq(affinity_find(&affinity, tokens, FOUR), 0);
    cr_assert_eq(affinity_find(&affinity, tokens, THREE - 1), 7);
    tokens[THREE] = -1;
    cr_assert_eq(affinity_find(&affinity, tokens, FOUR), 0);
    tokens[TWO - 1] = -1;
    cr_assert_eq(affinity_find(&affinity, tokens, FOUR), 7);
    tokens[0] = -1;
    cr_assert_eq(affinity_find(&affinity, tokens, FOUR), NONE);
}

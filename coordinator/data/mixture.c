// Shares an epoch among the parts, and finds the row of a draw.
#include "coordinator/data/mixture.h"

#include "coordinator/data/shuffle.h"

static double claim_of(const struct mixture_part *part) {
    return part->weight / ((double)part->draws + 0.5);
}

// Webster's method of apportionment: the shares are rounded to the nearest, and add up.
void mixture_share_draws(struct mixture_part *parts, size_t count) {
    int64_t left = 0;
    for (size_t i = 0; i < count; i++) {
        parts[i].draws = 1;
        left += parts[i].rows - 1;
    }
    for (; left > 0; left--) {
        struct mixture_part *neediest = parts;
        for (size_t i = 1; i < count; i++)
            if (claim_of(&parts[i]) > claim_of(neediest))
                neediest = &parts[i];
        neediest->draws++;
    }
}

int64_t mixture_example(const struct mixture_part *parts, uint64_t key, int64_t epoch,
                        int64_t draw) {
    const struct mixture_part *part = parts;
    int64_t first = 0;
    for (; draw >= part->draws; part++) {
        draw -= part->draws;
        first += part->rows;
    }
    int64_t drawn = epoch * part->draws + draw;
    uint64_t pass_key = random_bits(random_bits(key, part - parts), drawn / part->rows);
    return first + shuffle_index(pass_key, part->rows, drawn % part->rows);
}

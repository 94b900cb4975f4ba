// The order of the rows of a mixture. An epoch has as many draws as there are rows, shared among
// the parts by weight. Each part goes through its own rows, in one shuffle after another and across
// epochs, so every row is reached however small its part's weight.
#pragma once

#include <stddef.h>
#include <stdint.h>

// A data set's examples are those of one part after another.
struct mixture_part {
    double weight;
    int64_t rows;  // at least 1
    int64_t draws; // in an epoch; at least 1
};

void mixture_share_draws(struct mixture_part *parts, size_t count);

// The example that is draw number `draw` of `epoch`, where the first part has the first numbers.
int64_t mixture_example(const struct mixture_part *parts, uint64_t key, int64_t epoch,
                        int64_t draw);

// A running mean and variance, by Welford's method.
#pragma once

struct moments {
    double count, mean, squares; // the last are of the distances from the mean
};

static inline void moments_add(struct moments *moments, double value) {
    double distance = value - moments->mean;
    moments->mean += distance / ++moments->count;
    moments->squares += distance * (value - moments->mean);
}

// Unbiased.
static inline double moments_variance(struct moments moments) {
    return moments.count > 1 ? moments.squares / (moments.count - 1) : 0;
}

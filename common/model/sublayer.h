// What a kind of token mixer or of feed-forward provides. layer.c owns the norms and the residual
// stream round them, so a sublayer only maps rows [T, H] to rows [T, H].
#pragma once

#include "common/model/unit_pass.h"

// One sublayer of one layer, within a pass.
struct sublayer_pass {
    const struct pass *pass;
    struct unit_pass unit;
    const struct layer_shape *shape;
    struct sublayer_memory memory;
    const void *x;

    // For a mixer.
    const float *table;        // its type's, on the device; NULL if it has none
    struct kv_pages cache;     // this layer's part of each page
    struct state_slots states; // and of each slot
};

struct sublayer_gradients {
    const void *dy;
    void *dx; // may be `dy`, so it is written last
    bool accumulate;
};

struct runs {
    int32_t count;
    struct row_range items[6];
};

struct sublayer {
    void (*list_tensors)(struct tensor_list *, const struct layer_shape *, int32_t hidden);
    // Takes from `memory` all that the next two will.
    void (*measure)(struct sublayer_memory *, const struct layer_shape *);
    // A feed-forward is given a NULL `y` when it runs again only to refill its saved buffers.
    void (*forward)(const struct sublayer_pass *, void *y);
    void (*backward)(const struct sublayer_pass *, struct sublayer_gradients);

    // For tensor parallelism. In a slice, `forward` gives the rank's share of the columns of y.
    // The first makes the layer a slice's. The second lists, for a tensor of its own that has
    // several, the runs of rows that each give the rank a share.
    void (*divide)(struct layer_shape *, int32_t degree);
    void (*list_runs)(struct runs *, const struct layer_shape *, enum tensor_id);
};

// The columns of y that a sublayer computes.
static inline int32_t result_width(const struct layer_shape *layer, int32_t hidden) {
    return hidden / ways_of(layer->ways.results);
}

// Each of its own functions may be NULL, if it has no such thing.
struct mixer {
    struct sublayer sublayer;
    // What it keeps in one page of the cache, and in one slot for a sequence's recurrent state.
    int64_t (*page_bytes)(const struct layer_shape *, enum dtype);
    int64_t (*state_bytes)(const struct layer_shape *, enum dtype);
    // Its constants for positions below `positions`, or NULL for none. The caller frees them.
    float *(*make_table)(const struct model_shape *, const struct layer_shape *, int32_t positions,
                         int64_t *count);
};

extern const struct mixer attention_mixer, delta_mixer;
extern const struct sublayer mlp_feed_forward, experts_feed_forward;

const struct mixer *mixer_of(const struct layer_shape *layer);
const struct sublayer *feed_forward_of(const struct layer_shape *layer);

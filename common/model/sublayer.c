// The tables of token mixers and of feed-forwards.
#include "common/model/sublayer.h"

static const struct mixer *const mixers[MIXER_KINDS] = {
    [MIXER_ATTENTION] = &attention_mixer,
    [MIXER_DELTA] = &delta_mixer,
};

static const struct sublayer *const feed_forwards[FEED_FORWARD_KINDS] = {
    [FEED_FORWARD_MLP] = &mlp_feed_forward,
    [FEED_FORWARD_EXPERTS] = &experts_feed_forward,
};

const struct mixer *mixer_of(const struct layer_shape *layer) {
    return mixers[layer->mixer];
}

const struct sublayer *feed_forward_of(const struct layer_shape *layer) {
    return feed_forwards[layer->feed_forward];
}

// Builds and frees samples.
#include "coordinator/data/sample.h"

void sample_append(struct sample *sample, const int32_t *tokens, size_t count, bool trained,
                   int64_t version) {
    if (count == 0)
        return;
    int32_t start = (int32_t)sample->tokens.count;
    ARRAY_PUSH(&sample->spans, (struct span){start, start + (int32_t)count, trained, version});
    ARRAY_APPEND(&sample->tokens, tokens, count);
}

int32_t sample_trained_tokens(const struct sample *sample) {
    int32_t count = 0;
    for (size_t i = 0; i < sample->spans.count; i++) {
        const struct span *span = &sample->spans.items[i];
        if (span->trained)
            count += span->end - span_first_trained(*span);
    }
    return count;
}

struct sample sample_copy(const struct sample *sample) {
    struct sample copy = {0};
    for (size_t i = 0; i < sample->spans.count; i++) {
        const struct span *span = &sample->spans.items[i];
        sample_append(&copy, sample->tokens.items + span->start, span->end - span->start,
                      span->trained, span->version);
    }
    return copy;
}

void sample_free(struct sample *sample) {
    ARRAY_FREE(&sample->tokens);
    ARRAY_FREE(&sample->spans);
}

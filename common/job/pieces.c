// Numbers the pieces: the base's units in order, then the adapters'.
#include "common/job/pieces.h"

#include "common/base/number.h"

static int64_t count_in(const struct job *job, int32_t store) {
    if (store == NONE)
        return 0;
    struct layout layout = store_layout(job, &job->stores[store]);
    int64_t count = 0;
    for (int32_t unit = 0; unit < layout.units; unit++)
        count += divide_up(layout_unit(&layout, unit)->bytes, PIECE_BYTES);
    return count;
}

int64_t pieces_count(const struct job *job) {
    const struct job_model *generator = &job->models[job->generator];
    return count_in(job, generator->base) + count_in(job, generator->adapters);
}

struct piece pieces_find(const struct job *job, int64_t number) {
    const struct job_model *generator = &job->models[job->generator];
    int64_t in_base = count_in(job, generator->base);
    struct piece piece = {.store = number < in_base ? generator->base : generator->adapters,
                          .offset = (number < in_base ? number : number - in_base) * PIECE_BYTES};
    struct layout layout = store_layout(job, &job->stores[piece.store]);
    for (;; piece.unit++) {
        INVARIANT(piece.unit < layout.units);
        int64_t bytes = layout_unit(&layout, piece.unit)->bytes;
        piece.bytes = smaller(bytes - piece.offset, PIECE_BYTES);
        if (piece.bytes > 0)
            return piece;
        piece.offset -= round_up(bytes, PIECE_BYTES);
    }
}

void pieces_set_version(const struct job *job, struct copied *copied, int64_t version) {
    const struct job_model *generator = &job->models[job->generator];
    if (copied->version == version)
        return;
    int64_t frozen = generator->adapters == NONE ? 0 : count_in(job, generator->base);
    *copied = (struct copied){version, smaller(copied->count, frozen)};
}

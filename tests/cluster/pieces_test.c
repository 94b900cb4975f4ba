// The pieces cover the generator exactly, and a new version keeps the frozen ones.
#include "common/job/pieces.h"

#include "common/base/number.h"
#include "tests/core/sample_jobs.h"
#include "tests/support/support.h"

static struct job *wide_job(int32_t lora_rank) {
    struct model_shape shape = shape_of(source_path("tests/fixtures/models/qwen2"));
    shape.vocabulary = 20000; // so that a unit takes several pieces
    struct job *job = job_of(shape, lora_rank);
    job->generator = 0;
    return job;
}

Test(pieces, cover_every_unit_once_and_in_order) {
    for (int32_t lora_rank = 0; lora_rank <= 4; lora_rank += 4) {
        struct job *job = wide_job(lora_rank);
        int64_t number = 0;
        for (int32_t store = 0; store < job->store_count; store++) {
            struct layout layout = store_layout(job, &job->stores[store]);
            for (int32_t unit = 0; unit < layout.units; unit++) {
                int64_t bytes = layout_unit(&layout, unit)->bytes;
                for (int64_t offset = 0; offset < bytes; offset += PIECE_BYTES) {
                    struct piece piece = pieces_find(job, number++);
                    cr_assert(piece.store == store && piece.unit == unit && piece.offset == offset);
                    cr_assert_eq(piece.bytes, smaller(PIECE_BYTES, bytes - offset));
                }
            }
        }
        cr_assert_eq(number, pieces_count(job));
        free(job);
    }
}

static int64_t kept_of(const struct job *job, int64_t count, int64_t version) {
    struct copied copied = {7, count};
    pieces_set_version(job, &copied, version);
    cr_assert_eq(copied.version, version);
    return copied.count;
}

Test(pieces, only_the_trained_are_sent_again) {
    struct job *whole = wide_job(0), *adapted = wide_job(4);
    cr_assert_eq(kept_of(whole, 3, 7), 3);
    cr_assert_eq(kept_of(whole, 3, 8), 0);
    cr_assert_eq(kept_of(adapted, 3, 8), 3);
    cr_assert_eq(kept_of(adapted, pieces_count(adapted), 8), pieces_count(whole));
    free(whole);
    free(adapted);
}

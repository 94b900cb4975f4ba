// Packs random workloads, and unpacks them as traind's kernels would.
#include "coordinator/trainer/packer.h"
#include "tests/core/dice.h"
#include "tests/support/support.h"
#include "traind/batch.h"

enum { MAX_SAMPLES = 24, MAX_TOKENS = 4 * PAGE_TOKENS, VOCABULARY = 1000 };

// It differs from the one before in one token at most, and often ends at the edge of a page.
static struct sample random_sample(struct dice *dice, int32_t *tokens) {
    int32_t count = roll(dice, 0, 1) ? roll(dice, 1, MAX_TOKENS)
                                     : roll(dice, 1, 3) * PAGE_TOKENS + roll(dice, -1, 1);
    if (roll(dice, 0, 2))
        tokens[roll(dice, 0, MAX_TOKENS - 1)] = roll(dice, 0, VOCABULARY - 1);
    struct sample sample = {0};
    bool trained = roll(dice, 0, 7) == 0;
    for (int32_t start = 0; start < count; trained = !trained) {
        int32_t length = roll(dice, 0, 1) ? roll(dice, 1, count) : roll(dice, 1, 3) * PAGE_TOKENS;
        length = (int32_t)smaller(length, count - start);
        sample_append(&sample, tokens + start, length, trained, VERSION_NONE);
        start += length;
    }
    return sample;
}

static bool traind_accepts(const struct micro_batch *batch, int64_t capacity) {
    static struct job job = {.model_count = 1, .stores = {{.shape.vocabulary = VOCABULARY}}};
    job.plan = (struct plan){.micro_batch_tokens = capacity, .max_positions = MAX_TOKENS};
    struct message message = {.pass = {.request = &(struct pass_request){0},
                                       .tokens = LIST_OF(batch->tokens),
                                       .segments = LIST_OF(batch->segments),
                                       .sequence_outputs = LIST_OF(batch->sequence_outputs),
                                       .output_rows = LIST_OF(batch->output_rows),
                                       .targets = LIST_OF(batch->targets),
                                       .terms = {NULL, (int64_t)batch->targets.count}}};
    return batch_read(&message, &job, &(struct batch){0});
}

// Whether attention at the row sees exactly these tokens, its own last.
static bool row_sees(const struct micro_batch *batch, int32_t row, const int32_t *tokens,
                     int32_t count) {
    const struct segment *segment = batch->segments.items;
    while (row >= segment->start + segment->length)
        segment++;
    int32_t own = row - segment->start + 1;
    return segment->past + own == count &&
           !memcmp(batch->tokens.items + segment->source, tokens, segment->past * sizeof *tokens) &&
           !memcmp(batch->tokens.items + segment->start, tokens + segment->past,
                   own * sizeof *tokens);
}

// Returns how many of the batch's outputs, from `first` on, are the sample's.
static int32_t check_sample(const struct micro_batch *batch, size_t first,
                            const struct sample *sample, enum output_choice choice) {
    const int32_t *tokens = sample->tokens.items;
    if (choice == OUTPUT_LAST) {
        INVARIANT(row_sees(batch, batch->output_rows.items[first], tokens, sample->tokens.count));
        return 1;
    }
    size_t output = first;
    for (size_t i = 0; i < sample->spans.count; i++) {
        struct span span = sample->spans.items[i];
        for (int32_t at = span.start; span.trained && at < span.end; at++) {
            if (at == 0)
                continue;
            INVARIANT(output < batch->targets.count && batch->targets.items[output] == tokens[at]);
            INVARIANT(row_sees(batch, batch->output_rows.items[output++], tokens, at));
        }
    }
    return (int32_t)(output - first);
}

// Returns the number of rows that sharing has saved.
static int64_t check_packing(const struct workload *workload, int64_t capacity, int32_t ranks) {
    struct packing packing = packing_make(workload, capacity, ranks);
    cr_assert(packing.count >= ranks && packing.count % ranks == 0);
    int64_t next = 0, outputs = 0, saved = 0;
    for (int64_t number = 0; number < packing.count; number++) {
        const struct micro_batch *batch = &packing.batches[number];
        INVARIANT(traind_accepts(batch, capacity));
        INVARIANT(batch->sequence_outputs.count % workload->together == 0);
        size_t output = 0;
        for (size_t i = 0; i < batch->sequence_outputs.count; i++) {
            int32_t count =
                check_sample(batch, output, workload->samples[next++], workload->outputs);
            INVARIANT(count == batch->sequence_outputs.items[i]);
            output += count;
        }
        outputs += (int64_t)output;
        for (size_t i = 0; i < batch->segments.count; i++)
            saved += batch->segments.items[i].past;
    }
    cr_assert(next == workload->count && outputs == workload_outputs(workload));
    packing_free(&packing);
    return saved;
}

Test(packer, every_output_comes_once_in_order_and_sees_its_own_prefix) {
    int64_t saved = 0;
    for (uint64_t seed = 0; seed < 2000; seed++) {
        struct dice dice = {.seed = seed};
        struct sample samples[MAX_SAMPLES];
        const struct sample *pointers[MAX_SAMPLES];
        int32_t tokens[MAX_TOKENS];
        for (int32_t i = 0; i < MAX_TOKENS; i++)
            tokens[i] = i;
        int64_t together = roll(&dice, 1, 2), longest = 1;
        struct workload workload = {pointers, together * roll(&dice, 0, MAX_SAMPLES / 2), together,
                                    seed % 3 ? OUTPUT_BEFORE_TRAINED : OUTPUT_LAST};
        for (int64_t i = 0; i < workload.count; i++) {
            samples[i] = random_sample(&dice, tokens);
            pointers[i] = &samples[i];
            longest = larger(longest, (int64_t)samples[i].tokens.count);
        }
        int64_t capacity = together * longest + (seed % 2 ? roll(&dice, 0, 2000) : 0);
        saved += check_packing(&workload, capacity, roll(&dice, 1, 4));
        for (int64_t i = 0; i < workload.count; i++)
            sample_free(&samples[i]);
    }
    cr_assert_gt(saved, 0);
}

static struct sample answer_to(int32_t prompt_tokens, int32_t answer_tokens) {
    const int32_t tokens[MAX_TOKENS] = {0};
    struct sample sample = {0};
    sample_append(&sample, tokens, prompt_tokens, false, VERSION_NONE);
    sample_append(&sample, tokens, answer_tokens, true, 0);
    return sample;
}

Test(packer, the_whole_pages_of_a_groups_prompt_are_laid_down_once) {
    struct sample sample = answer_to(2 * PAGE_TOKENS + 5, 9);
    const struct sample *group[] = {&sample, &sample, &sample, &sample};
    struct workload workload = {group, 4, 1, OUTPUT_BEFORE_TRAINED};
    cr_assert_eq(check_packing(&workload, 1000, 1), 3 * 2 * (int64_t)PAGE_TOKENS);
    sample_free(&sample);
}

Test(packer, outputs_that_need_no_rows_of_their_own_count_against_the_capacity) {
    struct sample sample = answer_to(PAGE_TOKENS, 1);
    const struct sample *group[2 * PAGE_TOKENS];
    for (size_t i = 0; i < COUNT_OF(group); i++)
        group[i] = &sample;
    check_packing(&(struct workload){group, COUNT_OF(group), 1, OUTPUT_BEFORE_TRAINED},
                  PAGE_TOKENS + 1, 1);
    sample_free(&sample);
}

Test(packer, ranks_get_even_shares) {
    struct sample sample = answer_to(3, 8);
    const struct sample *six[] = {&sample, &sample, &sample, &sample, &sample, &sample};
    struct packing packing = packing_make(&(struct workload){six, 6, 1, OUTPUT_LAST}, 1000, 3);
    cr_assert_eq(packing.count, 3);
    for (int64_t i = 0; i < packing.count; i++)
        cr_assert_eq(packing.batches[i].tokens.count, 22);
    packing_free(&packing);
    sample_free(&sample);
}

Test(packer, traind_refuses_any_index_that_leaves_its_buffers) {
    struct sample sample = answer_to(PAGE_TOKENS + 1, 3);
    const struct sample *pair[] = {&sample, &sample};
    struct packing packing =
        packing_make(&(struct workload){pair, 2, 2, OUTPUT_BEFORE_TRAINED}, 200, 1);
    struct micro_batch *batch = packing.batches;
    struct segment *follower = &batch->segments.items[1];
    int32_t *indexes[] = {batch->tokens.items,      batch->targets.items,
                          batch->output_rows.items, batch->sequence_outputs.items,
                          &follower->start,         &follower->length,
                          &follower->past,          &follower->source};
    const int32_t wrong[] = {-1, VOCABULARY, INT32_MAX, INT32_MIN};
    for (size_t i = 0; i < COUNT_OF(indexes); i++) {
        cr_assert(traind_accepts(batch, 200));
        int32_t right = *indexes[i];
        for (size_t j = 0; j < COUNT_OF(wrong); j++) {
            *indexes[i] = wrong[j];
            cr_assert(!traind_accepts(batch, 200), "index %zu may be %d", i, wrong[j]);
        }
        *indexes[i] = right;
    }
    cr_assert(!traind_accepts(batch, (int64_t)batch->tokens.count - 1));
    packing_free(&packing);
    sample_free(&sample);
}

// Scoring and sampling.
#include <math.h>
#include <sys/mman.h>

#include "common/base/random.h"
#include "tests/ops/rig.h"

// Logits on the host, with NaN past the vocabulary. A `step` other than 0 rounds them, to make
// ties.
static float *make_logits(struct rig *rig, struct distribution d, float deviation, float step) {
    float *logits = rig_noise(rig, DTYPE_FP32, d.rows * d.stride, deviation);
    for (int64_t r = 0; r < d.rows; r++) {
        float *row = logits + r * d.stride;
        for (int i = 0; step != 0 && i < d.vocabulary; i++)
            row[i] = roundf(row[i] / step) * step;
        for (int64_t i = d.vocabulary; i < d.stride; i++)
            row[i] = NAN;
    }
    return logits;
}

static const struct score_case {
    int rows, vocabulary, stride;
    float inverse_temperature, deviation;
} score_cases[] = {
    {0, 8, 8, 1, 1},           {3, 2, 8, 1, 1},       {5, 13, 16, 1, 2},
    {67, 259, 320, 1.25F, 3},  {4, 1024, 1024, 2, 9}, {3, 50257, 50304, 0.8F, 4},
    {1, 151936, 151936, 1, 3},
};

static void run_score(struct rig *rig, const void *parameters) {
    const struct score_case *c = parameters;
    struct backend *b = rig->backend;
    rig_label(rig, "%d rows of %d logits", c->rows, c->vocabulary);
    struct distribution d = {c->rows, c->vocabulary, c->stride, NULL, c->inverse_temperature, NULL};
    float *logits = make_logits(rig, d, c->deviation, 0);
    int32_t *tokens = NEW(int32_t, c->rows);
    for (int r = 0; r < c->rows; r++)
        tokens[r] = r ? (int32_t)(random_bits(3, r) % c->vocabulary) : c->vocabulary - 1;
    d.logits = rig_upload(rig, logits, d.rows * d.stride * 4);

    struct score_tokens_backward op = {.forward = {d, rig_upload(rig, tokens, d.rows * 4), NULL}};
    op.forward.scores = rig_garbage(rig, DTYPE_FP32, 3 * d.rows);
    op.slopes = rig_random(rig, DTYPE_FP32, 2 * d.rows, 8);
    op.d_logits = rig_garbage(rig, rig->dtype, d.rows * d.stride);
    b->score_tokens(b, &op.forward);
    b->score_tokens_backward(b, &op);
    rig_result(rig, "scores", op.forward.scores, DTYPE_FP32, 3 * d.rows, 2e-6);
    rig_result(rig, "d_logits", op.d_logits, rig->dtype, d.rows * d.stride,
               roundings(rig->dtype, 2));
    free(logits);
    free(tokens);
}

static const struct sample_case {
    int rows, vocabulary, stride;
    float inverse_temperature;
    int top_k;
    float top_p, min_p, step;
    bool greedy;
} sample_cases[] = {
    {0, 8, 8, 1, 0, 1, 0, 0, false},
    {3, 1, 8, 1, 0, 1, 0, 0, false},
    {70, 13, 16, 1, 0, 1, 0, 0, false},
    {70, 13, 16, 0.5F, 20, 0.7F, 0, 0, false},
    {40, 259, 320, 1, 0, 1, 0, 2, true},
    {40, 259, 320, 0.3F, 1, 1, 0, 0, false},
    {40, 1003, 1008, 0.5F, 7, 1, 0, 1, false},
    {40, 1003, 1008, 1, 0, 0.6F, 0, 1, false},
    {40, 1003, 1008, 1, 0, 1e-6F, 0, 0, false},
    {6, 50257, 50304, 1, 0, 1, 0, 0, false},
    {6, 50257, 50304, 1.4F, 50, 0.9F, 0, 0, false},
    {3, 50257, 50304, 1, 0, 1, 0, 0, true},
    {3, 151936, 151936, 1, 0, 0.95F, 0, 0, false},
    {1, 262208, 262208, 1, 0, 1, 0, 0, false},
    {70, 13, 16, 0.5F, 0, 1, 0.3F, 0, false},
    {40, 1003, 1008, 1, 0, 1, 1, 2, false},
    {40, 1003, 1008, 0.4F, 30, 0.9F, 0.35F, 0, false},
    {20, 20011, 20016, 0.7F, 0, 1, 0.05F, 0, false},
    {3, 50257, 50304, 1, 5, 1, 1e-4F, 0, false},
};

static int descending(const void *a, const void *b) {
    return (*(const float *)a < *(const float *)b) - (*(const float *)a > *(const float *)b);
}

// The sum of the weights of the first `count` tokens, leaving out those below `floor`.
static double mass(const struct sample_case *c, const float *logits, int count, float floor) {
    double sum = 0;
    for (int i = 0; i < count; i++)
        sum += logits[i] >= floor ? exp((double)logits[i] * c->inverse_temperature) : 0;
    return sum;
}

// The least logit that is kept, were `top_p` greater by `slack`.
static float least_kept(const struct sample_case *c, const float *sorted, double slack) {
    int count = c->vocabulary, last = 0;
    float floor = sorted[c->top_k && c->top_k < count ? c->top_k - 1 : count - 1];
    if (c->top_p >= 1)
        return floor;
    double missing = (c->top_p + slack) * mass(c, sorted, count, floor);
    while ((missing -= mass(c, sorted + last, 1, floor)) > 0 && last < count - 1)
        last++;
    return fmaxf(floor, sorted[last]);
}

// Whether `token` is the draw for `uniform`, give or take the rounding of fp32 sums.
static bool is_the_draw(const struct sample_case *c, const float *logits, int token,
                        float uniform) {
    const double slack = 1e-5;
    int first_largest = 0;
    for (int i = 0; i < c->vocabulary; i++)
        first_largest = logits[i] > logits[first_largest] ? i : first_largest;
    if (c->greedy)
        return token == first_largest;

    float fewest = -INFINITY, most = -INFINITY;
    if (c->top_k || c->top_p < 1) {
        float *sorted = memory_copy(logits, c->vocabulary * sizeof(float));
        qsort(sorted, c->vocabulary, sizeof(float), descending);
        fewest = least_kept(c, sorted, -slack);
        most = least_kept(c, sorted, slack);
        free(sorted);
    }
    if (c->min_p > 0) {
        double least = logits[first_largest] + log((double)c->min_p) / c->inverse_temperature;
        fewest = fmaxf(fewest, (float)fmin(least + slack, logits[first_largest]));
        most = fmaxf(most, (float)(least - slack));
    }
    double before = mass(c, logits, token, fewest) / mass(c, logits, c->vocabulary, most);
    double after = mass(c, logits, token + 1, most) / mass(c, logits, c->vocabulary, fewest);
    return logits[token] >= most && before - slack <= uniform && uniform <= after + slack;
}

static int32_t position_of(int row) {
    return row % 5 == 2 ? -1 : row * 7;
}

static struct sampling sampling_of(const struct sample_case *c, int row) {
    return (struct sampling){
        random_bits(4, row), c->inverse_temperature, c->top_k, c->top_p, c->min_p,
        .greedy = c->greedy};
}

// Row r takes the settings of cases[r % case_count], and the position that `position_of` gives it.
static struct sample_tokens sample_mixed(struct rig *rig, const struct sample_case *cases,
                                         int case_count, const float *logits) {
    const struct sample_case *c = cases;
    struct sample_tokens op = {.distribution = {c->rows, c->vocabulary, .stride = c->stride}};
    struct sampling *sampling = NEW(struct sampling, c->rows);
    int32_t *numbers = NEW(int32_t, c->rows);
    op.tokens = rig_upload(rig, numbers, c->rows * 4L);
    for (int r = 0; r < c->rows; r++) {
        sampling[r] = sampling_of(&cases[r % case_count], r);
        numbers[r] = position_of(r);
        op.any_top_k |= sampling[r].top_k > 0;
        op.any_top_p |= sampling[r].top_p < 1;
        op.any_min_p |= sampling[r].min_p > 0;
    }
    op.distribution.logits = rig_upload(rig, logits, 4L * c->rows * c->stride);
    op.distribution.sampling = rig_upload(rig, sampling, c->rows * (int64_t)sizeof *sampling);
    op.positions = rig_upload(rig, numbers, c->rows * 4L);
    op.draws = rig_garbage(rig, DTYPE_FP32, 2L * c->rows * DRAW_RING);
    rig->backend->sample_tokens(rig->backend, &op);
    free(sampling);
    free(numbers);
    return op;
}

static struct sample_tokens sample(struct rig *rig, const struct sample_case *c,
                                   const float *logits) {
    return sample_mixed(rig, c, 1, logits);
}

// A row draws the same among rows of other settings as among rows of its own.
static void check_mixed_settings(struct rig *rig) {
    enum { ROWS = 36, VOCABULARY = 9001, STRIDE = 9008 };
    static const struct sample_case cases[] = {
        {ROWS, VOCABULARY, STRIDE, 1, 0, 1, 0, 0, false},
        {ROWS, VOCABULARY, STRIDE, 0.5F, 7, 1, 0, 0, false},
        {ROWS, VOCABULARY, STRIDE, 1.7F, 0, 0.6F, 0, 0, false},
        {ROWS, VOCABULARY, STRIDE, 0.8F, 50, 0.9F, 0, 0, false},
        {ROWS, VOCABULARY, STRIDE, 1, 3, 0.5F, 0, 0, true},
        {ROWS, VOCABULARY, STRIDE, 2, VOCABULARY, 1, 0, 0, false},
        {ROWS, VOCABULARY, STRIDE, 0.6F, 0, 1, 0.1F, 0, false},
    };
    enum { CASE_COUNT = COUNT_OF(cases) };
    float *logits =
        make_logits(rig, (struct distribution){ROWS, VOCABULARY, .stride = STRIDE}, 3, 0);
    const struct draw *mixed = sample_mixed(rig, cases, CASE_COUNT, logits).draws;
    for (int64_t i = 0; i < CASE_COUNT; i++) {
        rig_label(rig, "mixed settings, case %d", (int)i);
        const struct draw *alike = sample(rig, &cases[i], logits).draws;
        for (int64_t r = i; r < ROWS; r += CASE_COUNT)
            expect_same(rig, "the ring of draws", mixed + r * DRAW_RING, alike + r * DRAW_RING,
                        DRAW_RING * sizeof *mixed);
    }
    free(logits);
}

static void check_sample_case(struct rig *rig, const struct sample_case *c) {
    rig_label(rig, "%d rows of %d logits, top_k %d, top_p %g, min_p %g, greedy %d", c->rows,
              c->vocabulary, c->top_k, c->top_p, c->min_p, c->greedy);
    float *logits = make_logits(
        rig, (struct distribution){c->rows, c->vocabulary, .stride = c->stride}, 3, c->step);
    struct sample_tokens op = sample(rig, c, logits);
    int32_t *tokens = rig_download(rig, op.tokens, c->rows * 4L);
    int32_t *positions = rig_download(rig, op.positions, c->rows * 4L);
    for (int r = 0; r < c->rows; r++)
        if (tokens[r] < 0 || tokens[r] >= c->vocabulary)
            cr_assert_fail("%s: row %d drew token %d", rig->label, r, tokens[r]);

    struct score_tokens score = {op.distribution, op.tokens,
                                 rig_garbage(rig, DTYPE_FP32, 3L * c->rows)};
    score.distribution.sampling = NULL;
    score.distribution.inverse_temperature = c->inverse_temperature;
    rig->backend->score_tokens(rig->backend, &score);
    struct token_score *scores = rig_download(rig, score.scores, c->rows * 12L);
    struct draw *draws = NEW(struct draw, (size_t)c->rows * DRAW_RING);
    memset(draws, 0xff, sizeof *draws * c->rows * DRAW_RING);
    for (int r = 0; r < c->rows; r++) {
        int32_t p = position_of(r);
        if (p >= 0)
            draws[r * DRAW_RING + p % DRAW_RING] = (struct draw){tokens[r], scores[r].logprob};
        bool right = p < 0 ? tokens[r] == 0
                           : is_the_draw(c, logits + (int64_t)r * c->stride, tokens[r],
                                         random_uniform(random_bits(4, r), p));
        if (!right || positions[r] != p + (p >= 0))
            cr_expect_fail("%s: row %d at position %d got token %d and position %d", rig->label, r,
                           p, tokens[r], positions[r]);
    }
    int64_t bytes = (int64_t)sizeof *draws * c->rows * DRAW_RING;
    expect_same(rig, "the ring of draws", op.draws, rig_upload(rig, draws, bytes), bytes);
    free(logits);
    free(tokens);
    free(positions);
    free(scores);
    free(draws);
    rig_clear(rig);
}

static void check_frequencies(struct rig *rig) {
    enum { ROWS = 10000, VOCABULARY = 8 };
    static const float shares[VOCABULARY] = {0.3F, 0.01F, 0.2F, 0, 0.09F, 0.25F, 0.05F, 0.1F};
    rig_label(rig, "frequencies");
    float *logits = NEW(float, ROWS *VOCABULARY);
    for (int i = 0; i < ROWS * VOCABULARY; i++)
        logits[i] = 2 * logf(shares[i % VOCABULARY]);
    struct sample_case c = {ROWS, VOCABULARY, VOCABULARY, 0.5F, .top_p = 1};
    int32_t *tokens = rig_download(rig, sample(rig, &c, logits).tokens, ROWS * 4L);
    double seen[VOCABULARY] = {0}, drawn = 0, chi_squared = 0;
    for (int r = 0; r < ROWS; r++)
        if (position_of(r) >= 0)
            seen[tokens[r] & (VOCABULARY - 1)]++, drawn++;
    for (int i = 0; i < VOCABULARY; i++)
        chi_squared += pow(seen[i] - drawn * shares[i], 2) / (drawn * shares[i] + 1e-9);
    // With six degrees of freedom, one seed in a thousand would pass 22.5.
    cr_expect(chi_squared < 22.5, "%s: chi squared is %g", rig->label, chi_squared);
    free(logits);
    free(tokens);
}

// The second and third logits differ in one bit, for each bit in turn. Each row has its own draw.
static void check_close_logits(struct rig *rig) {
    enum { ROWS = 200, VOCABULARY = 8 };
    for (int bit = 0; bit < 22; bit++) {
        rig_label(rig, "logits that differ in bit %d", bit);
        const float row[VOCABULARY] = {1.5F, 1 + ldexpf(1, bit - 23), 1};
        float logits[ROWS][VOCABULARY];
        for (int r = 0; r < ROWS; r++)
            memcpy(logits[r], row, sizeof row);
        for (int top_k = 2; top_k <= 3; top_k++) {
            struct sample_case c = {ROWS, VOCABULARY, VOCABULARY, 1, top_k, .top_p = 1};
            int32_t *tokens = rig_download(rig, sample(rig, &c, logits[0]).tokens, ROWS * 4L);
            int64_t last = 0;
            for (int r = 0; r < ROWS; r++)
                last = larger(last, tokens[r]);
            cr_expect(last + 1 == top_k, "%s: top_k %d keeps %d", rig->label, top_k, (int)last + 1);
            free(tokens);
        }
    }
}

static void check_logits_that_are_not_finite(struct rig *rig) {
    enum { ROWS = 7, VOCABULARY = 300, STRIDE = 304 };
    static const float fills[ROWS] = {NAN, INFINITY, 0, -INFINITY, NAN, INFINITY, -INFINITY};
    float logits[ROWS][STRIDE];
    for (int r = 0; r < ROWS; r++)
        for (int i = 0; i < STRIDE; i++)
            logits[r][i] = r < 4 || i % 100 != 7 ? fills[r] : 1;
    for (int mode = 0; mode < 4; mode++) {
        rig_label(rig, "logits that are not finite, mode %d", mode);
        struct sample_case c = {ROWS,
                                VOCABULARY,
                                STRIDE,
                                1,
                                mode == 1 ? 5 : 0,
                                mode == 1 ? 0.9F : 1,
                                .greedy = mode == 2,
                                .min_p = mode == 3 ? 0.1F : 0};
        int32_t *tokens = rig_download(rig, sample(rig, &c, logits[0]).tokens, ROWS * 4L);
        for (int r = 0; r < ROWS; r++)
            cr_expect(tokens[r] >= 0 && tokens[r] < VOCABULARY, "%s: row %d", rig->label, r);
        cr_expect(tokens[ROWS - 1] % 100 == 7, "%s: an impossible token was drawn", rig->label);
        free(tokens);
    }
}

// A row alone gets the score that it gets among many.
static void check_score_invariance(struct rig *rig) {
    struct backend *b = rig->backend;
    rig_label(rig, "one row of logits among many");
    int64_t rows = b->kind == DEVICE_CPU ? 6 : 300;
    struct score_tokens op = {.distribution = {rows, 50257, 50304, NULL, 1.25F, NULL}};
    op.distribution.logits = rig_random(rig, DTYPE_FP32, rows * 50304, 3);
    op.tokens = rig_garbage(rig, DTYPE_FP32, rows);
    b->zero(b, (void *)op.tokens, rows * 4);
    struct token_score *all = op.scores = rig_garbage(rig, DTYPE_FP32, 3 * rows);
    b->score_tokens(b, &op);
    op.distribution.rows = 1;
    op.distribution.logits += 5L * 50304;
    op.scores = rig_garbage(rig, DTYPE_FP32, 3);
    b->score_tokens(b, &op);
    expect_same(rig, "the score", op.scores, all + 5, sizeof *all);
}

static void check_sampling(struct rig *rig) {
    if (rig->dtype != DTYPE_BF16) // logits are fp32 in every dtype
        return;
    for (size_t i = 0; i < COUNT_OF(sample_cases); i++)
        check_sample_case(rig, &sample_cases[i]);
    check_mixed_settings(rig);
    check_frequencies(rig);
    check_close_logits(rig);
    check_logits_that_are_not_finite(rig);
    check_score_invariance(rig);
}

ON_EACH_DEVICE(tokens) {
    check_cases(kind, CASES(run_score, score_cases));
    check_each(kind, check_sampling);
}

// Rows lie 2^30 values apart in memory that is hardly touched, so the last starts at value 2^32.
// test_gpu.c fills such a range.
static void check_far_rows(struct rig *rig) {
    enum { ROWS = 5, WIDTH = 16, VOCABULARY = 256 };
    const int64_t stride = GIB, bytes = ((ROWS - 1) * stride + VOCABULARY) * 4;
    float *logits = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (logits == MAP_FAILED)
        cr_skip_test("this host lends no 16 GiB of addresses");
    struct backend *b = rig->backend;
    void *x = rig_random(rig, rig->dtype, (int64_t)ROWS * WIDTH, 1);
    void *weight = rig_random(rig, rig->dtype, (int64_t)VOCABULARY * WIDTH, 1);
    const int32_t *tokens = rig_upload(rig, (int32_t[ROWS]){1, 2, 3, 4, 5}, ROWS * 4L);
    struct token_score *scores = rig_garbage(rig, DTYPE_FP32, 3L * ROWS);
    b->linear(b, &(struct linear){ROWS, WIDTH, VOCABULARY, x, weight, .scale = 1, .y = logits,
                                  .y_stride = stride, .wide = true});
    b->score_tokens(
        b, &(struct score_tokens){{ROWS, VOCABULARY, stride, logits, 1, NULL}, tokens, scores});

    float *alone = rig_garbage(rig, DTYPE_FP32, VOCABULARY);
    struct token_score *score = rig_garbage(rig, DTYPE_FP32, 3);
    for (int64_t row = 0; row < ROWS; row++) {
        rig_label(rig, "row %lld of a wide head", (long long)row);
        b->linear(b, &(struct linear){1, WIDTH, VOCABULARY,
                                      skip_elements(x, rig->dtype, row * WIDTH), weight, .scale = 1,
                                      .y = alone, .y_stride = VOCABULARY, .wide = true});
        b->score_tokens(b, &(struct score_tokens){
                               {1, VOCABULARY, VOCABULARY, alone, 1, NULL}, tokens + row, score});
        expect_same(rig, "logits", logits + row * stride, alone, VOCABULARY * 4L);
        expect_same(rig, "scores", scores + row, score, sizeof *score);
    }
    munmap(logits, bytes);
}

Test(cpu, large_offsets) {
    check_each(DEVICE_CPU, check_far_rows);
}

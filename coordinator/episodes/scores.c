// Log-probs of tokens that were not sampled. A prompt's come from a pass of the trainer. The
// likeliest token at a position comes from a probe: a greedy request for one token after that
// prefix, nearly all of which gend has in its cache.
#include <string.h>

#include "coordinator/episodes/state.h"

enum { PROBES_AT_ONCE = 256 }; // of one exchange; each has a copy of its prefix

#define LOG_OF_OVER_HALF (-0.69F) // a token this likely is the likeliest

bool episodes_await_scores(const struct episodes *episodes) {
    return episodes->unscored.count > 0;
}

static void take_scores(struct running *running, const float *logprobs) {
    struct exchange *exchange = &running->exchange;
    exchange->prompt_scores = NEW(struct position_score, exchange->prompt.count);
    for (size_t i = 0; i < exchange->prompt.count; i++)
        exchange->prompt_scores[i] =
            (struct position_score){.actual = {exchange->prompt.items[i], i ? logprobs[i - 1] : 0},
                                    .likeliest = {.token = TOKEN_NONE}};
    exchange_proceed(running);
}

bool episodes_score(struct episodes *episodes, struct trainer *trainer, int32_t model,
                    struct error *error) {
    size_t count = episodes->unscored.count;
    struct sample *samples = NEW(struct sample, count);
    const struct sample **scored = NEW(const struct sample *, count);
    struct model_pass pass = {.model = model,
                              .workload = {scored, 0, 1, OUTPUT_BEFORE_TRAINED},
                              .loss = {.kind = LOSS_NONE, .inverse_temperature = 1}};
    int64_t outputs = 0;
    for (size_t i = 0; i < count; i++) {
        struct running *running = episodes->unscored.items[i];
        size_t length = running->exchange.prompt.count;
        sample_append(&samples[i], running->exchange.prompt.items, length, true, VERSION_NONE);
        if (length > 1)
            scored[pass.workload.count++] = &samples[i];
        running->first_output = outputs;
        outputs += (int64_t)length - 1;
    }
    pass.outputs = NEW(float, outputs);
    bool ok = trainer_score(trainer, &pass, outputs > 0, error);

    // Meanwhile some may have been withdrawn, and others have joined behind them.
    while (ok && episodes->unscored.count && episodes->unscored.items[0]->first_output != NONE) {
        struct running *running = episodes->unscored.items[0];
        episodes_withdraw(running);
        take_scores(running, pass.outputs + running->first_output);
    }
    for (size_t i = 0; i < count; i++)
        sample_free(&samples[i]);
    free(samples);
    free((void *)scored);
    free(pass.outputs);
    return ok;
}

// `ids` are those before the position.
static void probe(struct running *running, struct position_score *score, const int32_t *ids,
                  size_t count, float inverse_temperature) {
    if (score->actual.logprob > LOG_OF_OVER_HALF)
        score->likeliest = score->actual;
    if (score->likeliest.token != TOKEN_NONE || running->unanswered == PROBES_AT_ONCE)
        return;
    struct sample_request request = {
        .tokens = ids,
        .token_count = (int32_t)count,
        .max_new_tokens = 1,
        .sampling = {.inverse_temperature = inverse_temperature, .top_p = 1, .greedy = true}};
    episodes_submit(running, &request, 0, score);
}

void scores_probe(struct running *running) {
    struct exchange *exchange = &running->exchange;
    for (size_t i = 1; exchange->prompt_scores && i < exchange->prompt.count; i++)
        probe(running, &exchange->prompt_scores[i], exchange->prompt.items, i, 1);
    ARRAY(int32_t) ids = {0};
    ARRAY_APPEND(&ids, exchange->prompt.items, exchange->prompt.count);
    for (int32_t index = 0; index < exchange->choice_count; index++) {
        struct choice *choice = &exchange->choices[index];
        ids.count = exchange->prompt.count;
        for (size_t i = 0; i < choice->tokens.count; i++) {
            probe(running, &choice->tokens.items[i], ids.items, ids.count,
                  running->sampling.sampling.inverse_temperature);
            ARRAY_PUSH(&ids, choice->tokens.items[i].actual.token);
        }
    }
    ARRAY_FREE(&ids);
}

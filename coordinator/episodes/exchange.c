// The life of an exchange: admitted, its prompt scored, sampled, probed, and recorded. Most take
// only the first, the third and the last of those steps.
#include <string.h>
#include <xxhash.h>

#include "common/base/random.h"
#include "coordinator/episodes/state.h"

static bool overrules(const struct sampling_wishes *wishes, const struct config_generation *job) {
    return (wishes->has_temperature && wishes->temperature != job->temperature) ||
           (wishes->has_top_p && wishes->top_p != job->top_p) ||
           (wishes->has_top_k && wishes->top_k != job->top_k) ||
           (wishes->has_min_p && wishes->min_p != job->min_p) ||
           (wishes->has_ignore_eos && wishes->ignore_eos != job->ignore_eos);
}

static void choose_sampling(struct running *running, const struct exchange_request *request) {
    struct episodes *episodes = running->episodes;
    struct config_generation settings = *running->episode->options.settings;
    const struct sampling_wishes *wishes = &request->wishes;
    if (!running->exchange.recorded) {
        settings.temperature = wishes->has_temperature ? wishes->temperature : settings.temperature;
        settings.top_p = wishes->has_top_p ? wishes->top_p : settings.top_p;
        settings.top_k = wishes->has_top_k ? wishes->top_k : settings.top_k;
        settings.min_p = wishes->has_min_p ? wishes->min_p : settings.min_p;
        settings.ignore_eos = wishes->has_ignore_eos ? wishes->ignore_eos : settings.ignore_eos;
    } else if (!episodes->has_overruled && overrules(wishes, &settings)) {
        episodes->has_overruled = true;
        journal_warning(episodes->options.journal,
                        "a request has its own temperature, top_p, top_k, min_p or ignore_eos; "
                        "the job's generation settings are used instead, here and from now on");
    }
    for (size_t i = 0; i < request->stop.count; i++)
        ARRAY_PUSH(&running->stop, text_copy(request->stop.items[i]));
    for (size_t i = 0; i < settings.stop.count; i++)
        ARRAY_PUSH(&running->stop, text_copy(settings.stop.items[i]));

    struct sample_request *sampling = &running->sampling;
    sampling->tokens = running->exchange.prompt.items;
    sampling->token_count = (int32_t)running->exchange.prompt.count;
    sampling->sampling = (struct sampling){
        .inverse_temperature = settings.temperature > 0 ? (float)(1 / settings.temperature) : 1,
        .top_k = (int32_t)smaller(settings.top_k, INT32_MAX),
        .top_p = (float)settings.top_p,
        .min_p = (float)settings.min_p,
        .greedy = settings.temperature == 0};
    if (!settings.ignore_eos)
        sampling->stop_tokens = episodes->options.end_tokens;
    sampling->stop_texts =
        (struct config_texts){(const char *const *)running->stop.items, running->stop.count};
}

// A row's prompt is checked as the data is read, but tools and agents add to it.
static void warn_of_long_prompt(struct episodes *episodes, long long length, long long positions,
                                long long limit) {
    long long room = positions - length;
    if (room >= limit || episodes->has_shortened)
        return;
    episodes->has_shortened = true;
    journal_warning(episodes->options.journal,
                    "an episode's first prompt has %lld tokens, with its tools and instructions, "
                    "which leaves %lld of its %lld new tokens; raise data.max_prompt_tokens",
                    length, room > 0 ? room : 0, limit);
}

// In a recorded episode a caller's limit only shortens the turn. Elsewhere it is a promise.
static bool choose_length(struct running *running, struct error *error) {
    struct exchange *exchange = &running->exchange;
    const struct record *parent = running->prompt.parent;
    long long length = (long long)exchange->prompt.count, asked = running->request.max_tokens;
    long long positions = running->episode->options.max_positions;
    if (!positions)
        positions = running->episodes->options.max_positions;
    long long limit = running->episode->options.settings->max_new_tokens;
    long long used = parent ? length - parent->prompt_tokens : 0;
    long long needed = exchange->recorded || !asked ? !running->request.only_scores : asked;
    if (exchange->recorded && !parent)
        warn_of_long_prompt(running->episodes, length, positions, limit);
    if (length + needed > positions)
        return error_set(error,
                         "this model's maximum context length is %lld tokens, and the prompt has "
                         "%lld, with %lld more needed for the reply",
                         positions, length, needed);
    if (used >= limit)
        return error_set(error,
                         "the maximum context length of this episode is its prompt and %lld "
                         "tokens, and the conversation has %lld after its prompt",
                         limit, used);
    exchange->tokens_left = smaller(limit - used, positions - length);
    int64_t most = exchange->recorded ? exchange->tokens_left : asked;
    running->sampling.max_new_tokens =
        (int32_t)(asked ? smaller(asked, most) : exchange->tokens_left);
    return true;
}

// Of all in the request that can change its tokens.
static uint64_t digest_request(const struct running *running) {
    const struct exchange_request *request = &running->request;
    const uint64_t facts[] = {
        XXH3_64bits(running->sampling.tokens, running->sampling.token_count * sizeof(int32_t)),
        running->sampling.max_new_tokens, running->exchange.choice_count,
        request->seeded ? request->seed : 0,
        running->prompt.parent ? running->prompt.parent->key : 0};
    uint64_t digest = XXH3_64bits(facts, sizeof facts);
    for (size_t i = 0; i < running->stop.count; i++)
        digest =
            XXH3_64bits_withSeed(running->stop.items[i], strlen(running->stop.items[i]), digest);
    return digest;
}

static bool is_taken(const struct request_place *place) {
    return place->running || place->recorded;
}

// The first place of its kind that has been given up. Else a retry shares the last, and any other
// request gets a new one.
static struct request_place *find_place(struct episode *episode, struct request_place fresh,
                                        bool is_retry) {
    struct request_place *last = NULL;
    for (size_t i = 0; i < episode->places.count; i++) {
        struct request_place *place = &episode->places.items[i];
        if (place->digest == fresh.digest && !is_taken(place))
            return place;
        if (place->digest == fresh.digest)
            last = place;
    }
    if (last && is_retry)
        return last;
    fresh.number = last ? last->number + 1 : 0;
    ARRAY_PUSH(&episode->places, fresh);
    return &episode->places.items[episode->places.count - 1];
}

static bool take_place(struct running *running, struct error *error) {
    struct episode *episode = running->episode;
    struct exchange *exchange = &running->exchange;
    if (!exchange->recorded) {
        exchange->key = running->request.seeded
                            ? random_bits(running->request.seed, RANDOM_SAMPLING)
                            : random_bits(episode->options.key, episode->begun++);
        return true;
    }
    struct request_place fresh = {.digest = digest_request(running),
                                  .choices = exchange->choice_count};
    struct request_place *place = find_place(episode, fresh, running->request.is_retry);
    exchange->turns_left = episode->options.max_turns;
    for (const struct request_place *other = episode->places.items;
         other < episode->places.items + episode->places.count; other++)
        exchange->turns_left -= other == place || is_taken(other) ? other->choices : 0;
    if (exchange->turns_left < 0) {
        episode->places.count -= place == &episode->places.items[episode->places.count - 1];
        return error_set(error, "the episode may have no more than %lld turns",
                         (long long)episode->options.max_turns);
    }
    place->running++;
    running->place = place - episode->places.items;
    exchange->key = random_bits(random_bits(episode->options.key, place->digest), place->number);
    return true;
}

static bool admit(struct running *running, const struct exchange_request *request,
                  enum refusal *refusal, struct error *error) {
    *refusal = REFUSAL_ENDED;
    if (running->episode->ended)
        return error_set(error, "the episode has ended");
    *refusal = REFUSAL_INVALID;
    if (running->exchange.recorded &&
        (request->scores_prompt || request->finds_likeliest || request->only_scores))
        return error_set(error, "only the task serve gives log-probs of tokens that were not "
                                "sampled, or a reply of no tokens");
    if (!prompt_build(running, request, refusal, error))
        return false;
    if (request->messages && !request->without_calls && !episodes_parse_calls(running->episodes) &&
        json_array_size(json_object_get(running->prompt.variables, "tools")))
        return error_set(error, "the request has tools, and the format of this model's calls is "
                                "not known; set model.chat_template or model.response_template");
    *refusal = REFUSAL_TOO_LONG;
    if (!choose_length(running, error))
        return false;
    choose_sampling(running, request);
    *refusal = REFUSAL_OUT_OF_TURNS;
    return take_place(running, error);
}

static void open_choices(struct running *running) {
    struct exchange *exchange = &running->exchange;
    const struct exchange_request *request = &running->request;
    const struct prompt *prompt = &running->prompt;
    struct turn_decoder_options options = {
        .tokenizer = running->episodes->options.tokenizer,
        .format = prompt->messages ? running->episodes->format : NULL,
        .tools = request->without_calls ? NULL : json_object_get(prompt->variables, "tools"),
        .stop = {running->sampling.stop_texts.items, request->keeps_stop ? 0 : request->stop.count},
        .keeps_special = request->keeps_special,
        .continues = !prompt->messages || prompt->continues};
    exchange->choices = NEW(struct choice, exchange->choice_count);
    running->decoders = NEW(struct turn_decoder, exchange->choice_count);
    size_t reply_start = exchange->prompt.count - prompt->forced_tokens;
    for (int32_t i = 0; i < exchange->choice_count; i++) {
        turn_decoder_init(&running->decoders[i], &options, exchange->prompt.items, reply_start);
        for (size_t at = reply_start; at < exchange->prompt.count; at++)
            turn_decoder_add(&running->decoders[i], exchange->prompt.items[at], false);
        exchange->choices[i].texts = turn_decoder_texts(&running->decoders[i]);
    }
}

static void submit_choices(struct running *running) {
    running->submitted = true;
    for (int32_t i = 0; i < running->exchange.choice_count; i++) {
        running->sampling.sampling.key = random_bits(running->exchange.key, i);
        if (running->request.only_scores)
            running->exchange.choices[i].finish = FINISH_LENGTH;
        else
            episodes_submit(running, &running->sampling, i, NULL);
    }
}

struct exchange *exchange_begin(struct episode *episode, const struct exchange_request *request,
                                enum refusal *refusal, struct error *error) {
    INVARIANT(request->scores_prompt || !request->only_scores);
    struct running *running = NEW(struct running, 1);
    *running = (struct running){.exchange = {.choice_count = (int32_t)larger(request->choices, 1),
                                             .recorded = episode_is_recorded(episode)},
                                .episodes = episode->episodes,
                                .episode = episode,
                                .request = *request,
                                .first_output = NONE};
    if (!admit(running, request, refusal, error)) {
        episode->counts.out_of_tokens |= *refusal == REFUSAL_TOO_LONG;
        episode->counts.out_of_turns |= *refusal == REFUSAL_OUT_OF_TURNS;
        running->episode = NULL;
        exchange_free(&running->exchange);
        return NULL;
    }
    ARRAY_PUSH(&episode->running, running);
    open_choices(running);
    if (request->scores_prompt)
        ARRAY_PUSH(&running->episodes->unscored, running);
    else
        submit_choices(running);
    return &running->exchange;
}

static void leave_episode(struct running *running, enum exchange_state state) {
    struct episode *episode = running->episode;
    if (state != EXCHANGE_FINISHED)
        episodes_withdraw(running);
    if (running->exchange.recorded)
        episode->places.items[running->place].running--;
    size_t index = 0;
    while (episode->running.items[index] != running)
        index++;
    episode->running.items[index] = episode->running.items[--episode->running.count];
    running->episode = NULL;
    running->exchange.state = state;
}

static void notify(const struct running *running) {
    if (running->request.notify)
        running->request.notify(running->request.context);
}

void exchange_cancel(struct running *running) {
    leave_episode(running, EXCHANGE_CANCELLED);
    notify(running);
}

void exchange_proceed(struct running *running) {
    if (!running->submitted)
        submit_choices(running);
    if (!running->unanswered && running->request.finds_likeliest)
        scores_probe(running);
    if (running->unanswered)
        return;
    if (running->exchange.recorded) {
        struct request_place *place = &running->episode->places.items[running->place];
        for (int32_t i = 0; !place->recorded && i < running->exchange.choice_count; i++)
            history_add(running, i);
        place->recorded = true;
    }
    leave_episode(running, EXCHANGE_FINISHED);
    notify(running);
}

// Nine letters and digits, which Mistral's templates insist on.
static json_t *call_id(uint64_t bits) {
    static const char alphabet[] = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    char id[9];
    for (size_t i = 0; i < sizeof id; i++, bits /= sizeof alphabet - 1)
        id[i] = alphabet[bits % (sizeof alphabet - 1)];
    return json_stringn(id, sizeof id);
}

static void finish_message(struct choice *choice, struct response_parser *parser, uint64_t key) {
    struct error fault;
    choice->message = response_parser_finish(parser, &fault);
    choice->malformed = fault.message[0] ? text_copy(fault.message) : NULL;
    json_t *calls = json_object_get(choice->message, "tool_calls");
    for (size_t i = 0; i < json_array_size(calls); i++)
        json_object_set_new(json_array_get(calls, i), "id", call_id(random_bits(~key, i)));
}

void exchange_take_event(struct running *running, int32_t index, const struct sample_event *event) {
    struct choice *choice = &running->exchange.choices[index];
    struct turn_decoder *decoder = &running->decoders[index];
    if (!choice->tokens.count)
        choice->cached_tokens =
            (int32_t)smaller(event->cached_tokens, running->sampling.token_count);
    for (int32_t i = 0; i < event->draw_count; i++) {
        struct draw draw = event->draws[i], unknown = {.token = TOKEN_NONE};
        ARRAY_PUSH(&choice->tokens,
                   (struct position_score){draw, running->sampling.sampling.greedy ? draw : unknown,
                                           event->version});
        turn_decoder_add(decoder, draw.token,
                         end_tokens_include(&running->sampling.stop_tokens, draw.token));
    }
    choice->worker = event->worker;
    choice->finish = event->finish;
    if (event->finish || running->request.streamed)
        turn_decoder_release(decoder, event->finish != FINISH_NONE);
    if (event->finish && decoder->parser)
        finish_message(choice, decoder->parser, random_bits(running->exchange.key, index));
    if (!running->unanswered)
        exchange_proceed(running);
    else if (running->request.streamed)
        notify(running);
}

void exchange_free(struct exchange *exchange) {
    struct running *running = (struct running *)exchange;
    if (!running)
        return;
    if (running->episode)
        leave_episode(running, EXCHANGE_CANCELLED);
    for (int32_t i = 0; exchange->choices && i < exchange->choice_count; i++) {
        ARRAY_FREE(&exchange->choices[i].tokens);
        json_decref(exchange->choices[i].message);
        free(exchange->choices[i].malformed);
        turn_decoder_free(&running->decoders[i]);
    }
    for (size_t i = 0; i < running->stop.count; i++)
        free(running->stop.items[i]);
    ARRAY_FREE(&running->stop);
    ARRAY_FREE(&exchange->prompt);
    free(exchange->prompt_scores);
    free(exchange->choices);
    free(running->decoders);
    json_decref(running->prompt.messages);
    json_decref(running->prompt.variables);
    json_decref(running->prompt.text);
    free(running);
}

// The real endpoint and episodes over a sampler that draws what it is told, for
// tests/peers/test_responses.py.
//
// Each line of standard input is a JSON command, and gets a line of JSON in reply:
//   {"open": FOLDER, "end_tokens", "response_template"}   -> {"base_url"} or {"error"}
//   {"begin": {"max_new_tokens", "max_turns"}}            -> {"api_key"}
//   {"script": [IDS, ...]}, one for each of the next turns -> {"held"}: turns that have had none
//   {"end": true}                                          -> {"branches"}
#include <stdio.h>
#include <unistd.h>

#include "coordinator/http/endpoint.h"

struct scripted_request {
    int64_t id;
    json_t *ids; // NULL if it is held for ever
    int32_t drawn, limit;
};

struct sampler {
    json_t *scripts;
    ARRAY(struct scripted_request) requests;
    int64_t next_id;
    struct draw draw;
};

int64_t sampler_submit(struct sampler *sampler, const struct sample_request *request) {
    ARRAY_PUSH(&sampler->requests,
               (struct scripted_request){sampler->next_id,
                                         json_incref(json_array_get(sampler->scripts, 0)), 0,
                                         request->max_new_tokens});
    json_array_remove(sampler->scripts, 0);
    return sampler->next_id++;
}

void sampler_cancel(struct sampler *sampler, int64_t id) {
    for (size_t i = 0; i < sampler->requests.count; i++) {
        if (sampler->requests.items[i].id != id)
            continue;
        json_decref(sampler->requests.items[i].ids);
        sampler->requests.items[i] = sampler->requests.items[--sampler->requests.count];
    }
}

void sampler_dispatch(struct sampler *sampler) {
    (void)sampler;
}

bool sampler_next(struct sampler *sampler, struct sample_event *event) {
    for (size_t i = 0; i < sampler->requests.count; i++) {
        struct scripted_request *request = &sampler->requests.items[i];
        if (!request->ids)
            continue;
        sampler->draw.token =
            (int32_t)json_integer_value(json_array_get(request->ids, request->drawn++));
        *event = (struct sample_event){.id = request->id, .draws = &sampler->draw, .draw_count = 1};
        if ((size_t)request->drawn == json_array_size(request->ids))
            event->finish = FINISH_STOP;
        else if (request->drawn == request->limit)
            event->finish = FINISH_LENGTH;
        if (event->finish)
            sampler_cancel(sampler, request->id);
        return true;
    }
    return false;
}

struct driver {
    struct event_loop *loop;
    struct sampler sampler;
    struct tokenizer *tokenizer;
    struct episodes *episodes;
    struct http_endpoint *endpoint;
    struct config_generation settings;
    struct episode *episode;
    bool has_input;
};

static void close_model(struct driver *driver) {
    episode_free(driver->episode);
    endpoint_close(driver->endpoint);
    episodes_close(driver->episodes);
    tokenizer_close(driver->tokenizer);
    *driver = (struct driver){.loop = driver->loop, .sampler = driver->sampler};
}

static json_t *open_model(struct driver *driver, const json_t *command) {
    struct error error;
    close_model(driver);
    driver->tokenizer =
        tokenizer_open(json_string_value(json_object_get(command, "open")), NULL, &error);
    INVARIANT(driver->tokenizer);
    struct episodes_options options = {.loop = driver->loop,
                                       .sampler = &driver->sampler,
                                       .tokenizer = driver->tokenizer,
                                       .response_template =
                                           json_object_get(command, "response_template"),
                                       .vocabulary = tokenizer_size(driver->tokenizer),
                                       .max_positions = 8192};
    const json_t *ends = json_object_get(command, "end_tokens");
    for (size_t i = 0; i < json_array_size(ends); i++)
        options.end_tokens.ids[options.end_tokens.count++] =
            (int32_t)json_integer_value(json_array_get(ends, i));
    driver->episodes = episodes_open(&options, &error);
    if (driver->episodes)
        driver->endpoint = endpoint_open(&(struct endpoint_options){driver->loop, driver->episodes,
                                                                    ENDPOINT_LOOPBACK, "scripted"},
                                         &error);
    return driver->endpoint ? json_pack("{ss}", "base_url", endpoint_base_url(driver->endpoint))
                            : json_pack("{ss}", "error", error.message);
}

static json_t *begin(struct driver *driver, const json_t *limits) {
    episode_free(driver->episode);
    json_array_clear(driver->sampler.scripts);
    driver->settings = (struct config_generation){
        .max_new_tokens = json_integer_value(json_object_get(limits, "max_new_tokens")),
        .temperature = 1,
        .top_p = 1};
    struct episode_options options = {.settings = &driver->settings,
                                      .max_turns =
                                          json_integer_value(json_object_get(limits, "max_turns"))};
    driver->episode = episode_begin(driver->episodes, &options);
    return json_pack("{ss}", "api_key", episode_api_key(driver->episode));
}

static json_t *describe(const struct branch *branch) {
    json_t *ids = json_array(), *trained = json_array();
    for (size_t i = 0; i < branch->sample.spans.count; i++) {
        struct span span = branch->sample.spans.items[i];
        for (int32_t at = span.start; at < span.end; at++) {
            json_array_append_new(ids, json_integer(branch->sample.tokens.items[at]));
            json_array_append_new(trained, json_integer(span.trained));
        }
    }
    return json_pack("{so so si sO?}", "ids", ids, "trained", trained, "prompt_tokens",
                     branch->prompt_tokens, "messages", branch->messages);
}

static json_t *end(struct driver *driver) {
    episode_end(driver->episode);
    struct branches branches = episode_branches(driver->episode);
    json_t *list = json_array();
    for (size_t i = 0; i < branches.count; i++)
        json_array_append_new(list, describe(&branches.items[i]));
    branches_free(&branches);
    return json_pack("{so}", "branches", list);
}

static json_t *obey(struct driver *driver, const json_t *command) {
    if (json_object_get(command, "open"))
        return open_model(driver, command);
    if (json_object_get(command, "begin"))
        return begin(driver, json_object_get(command, "begin"));
    if (json_object_get(command, "end"))
        return end(driver);
    json_array_extend(driver->sampler.scripts, json_object_get(command, "script"));
    return json_pack("{si}", "held", (int)driver->sampler.requests.count);
}

static bool note_input(void *driver, struct error *error) {
    (void)error;
    ((struct driver *)driver)->has_input = true;
    return true;
}

int main(void) {
    struct driver driver = {.loop = event_loop_new(), .sampler = {.scripts = json_array()}};
    event_loop_add_descriptor(driver.loop, STDIN_FILENO,
                              (struct event_handler){note_input, &driver});
    char *line = NULL;
    size_t capacity = 0;
    for (struct error error; event_loop_run_once(driver.loop, &error);) {
        if (!driver.has_input)
            continue;
        driver.has_input = false;
        if (getline(&line, &capacity, stdin) < 0)
            break;
        json_t *command = json_loads(line, 0, NULL), *reply = obey(&driver, command);
        json_dumpf(reply, stdout, JSON_COMPACT);
        putchar('\n');
        fflush(stdout);
        json_decref(reply);
        json_decref(command);
    }
    free(line);
    close_model(&driver);
    event_loop_free(driver.loop);
    json_decref(driver.sampler.scripts);
    ARRAY_FREE(&driver.sampler.requests);
    return 0;
}

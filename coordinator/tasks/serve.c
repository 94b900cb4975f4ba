// The weights stay lent for generation, except while the trainer scores prompts.
#include "coordinator/tasks/serve.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/file.h"
#include "common/base/random.h"
#include "common/terminal/terminal.h"
#include "coordinator/events/signals.h"
#include "coordinator/http/endpoint.h"
#include "coordinator/http/server.h"

#define ENDPOINT_FILE "endpoint.json"

// Scoring empties the KV cache. So requests that are being sampled get this long between two
// passes.
#define LEAST_LEASE_SECONDS 1.0

static void remove_endpoint_file(const struct config *config) {
    char *path = path_join(config->output_dir, ENDPOINT_FILE);
    unlink(path);
    free(path);
}

bool service_prepare(struct service *service, const struct setup *setup, struct error *error) {
    const struct config *config = &setup->config;
    *service = (struct service){0};
    snprintf(service->listen, sizeof service->listen, "%s", config->serve.listen);
    remove_endpoint_file(config); // of a server that was killed
    return episodes_check_template(setup->models.tokenizer, config->model.response_template,
                                   error) &&
           (http_can_listen(service->listen, error) || error_context(error, "serve.listen"));
}

static bool announce(const struct service *service, const struct run *run,
                     const struct http_endpoint *endpoint, struct error *error) {
    char *path = path_join(run->config->output_dir, ENDPOINT_FILE);
    json_t *document = json_pack("{ss ss ss}", "base_url", endpoint_base_url(endpoint), "api_key",
                                 service->api_key, "model", endpoint_model(endpoint));
    mode_t mask = umask(077);
    bool ok = run_check_folder(run, error) && file_write_json(path, document, error);
    umask(mask);
    if (ok)
        terminal_line("%-10s %s, with the key in %s", "serving", endpoint_base_url(endpoint), path);
    if (ok && !endpoint_is_local(endpoint))
        journal_warning(run->journal,
                        "serve.listen lets other hosts call, and HTTP is not encrypted");
    json_decref(document);
    free(path);
    return ok && journal_flush(run->journal, error);
}

static bool lend_weights(struct run *run, struct error *error) {
    run_enter(run, PHASE_GATHER);
    bool ok = engine_open(run->engine, PURPOSE_GENERATE, model_bit(run->models->primary), error);
    run_enter(run, PHASE_GENERATE);
    return ok;
}

static bool score_prompts(struct run *run, struct episodes *episodes, struct error *error) {
    run_enter(run, PHASE_SCORE);
    return engine_close(run->engine, NULL, error) &&
           episodes_score(episodes, run->trainer, run->models->primary, error) &&
           lend_weights(run, error);
}

static bool answer_until_stopped(struct run *run, struct episodes *episodes, struct error *error) {
    for (double lent = clock_now(); !signals_stop();) {
        if (!event_loop_run_once(run->loop, error) || !journal_flush(run->journal, error))
            return false;
        episodes_advance(episodes);
        bool may_score =
            !episodes_are_sampling(episodes) || clock_now() - lent > LEAST_LEASE_SECONDS;
        if (!episodes_await_scores(episodes) || !may_score)
            continue;
        if (!score_prompts(run, episodes, error))
            return false;
        lent = clock_now();
    }
    return true;
}

static bool serve(struct service *service, struct run *run, struct episodes *episodes,
                  struct error *error) {
    struct endpoint_options options = {run->loop, episodes, service->listen,
                                       run->config->model.path};
    struct http_endpoint *endpoint = endpoint_open(&options, error);
    if (!endpoint)
        return error_context(error, "serve.listen");
    struct episode *episode = episode_begin(
        episodes,
        &(struct episode_options){.key = random_bits(run->setup->job.seed, RANDOM_SAMPLING),
                                  .settings = &run->config->generation,
                                  .unrecorded = true,
                                  .api_key = *service->api_key ? service->api_key : NULL});
    snprintf(service->api_key, sizeof service->api_key, "%s", episode_api_key(episode));
    char *port = strrchr(service->listen, ':') + 1; // which may have been 0
    snprintf(port, service->listen + sizeof service->listen - port, "%d", endpoint_port(endpoint));

    bool ok = announce(service, run, endpoint, error) && answer_until_stopped(run, episodes, error);
    if (run_check_folder(run, &(struct error){0}))
        remove_endpoint_file(run->config);
    struct endpoint_totals totals = endpoint_totals(endpoint);
    terminal_line("%-10s requests: %s, prompt tokens: %s, new tokens: %s", "served",
                  phrase_count(totals.requests).text, phrase_count(totals.prompt_tokens).text,
                  phrase_count(totals.completion_tokens).text);
    episode_end(episode);
    endpoint_close(endpoint);
    episode_free(episode);
    return ok;
}

bool service_run(struct service *service, struct run *run, struct error *error) {
    const struct job *job = &run->setup->job;
    struct episodes_options options = {
        .loop = run->loop,
        .sampler = run->sampler,
        .journal = run->journal,
        .tokenizer = run->models->tokenizer,
        .response_template = run->config->model.response_template,
        .end_tokens = run->models->end_tokens,
        .vocabulary = job->stores[job->models[run->models->primary].base].shape.vocabulary,
        .max_positions = job->plan.max_positions};
    event_loop_defer_stop(run->loop, true); // a signal is this task's own end, and no failure
    struct episodes *episodes = episodes_open(&options, error);
    bool ok = episodes && lend_weights(run, error) && serve(service, run, episodes, error) &&
              engine_close(run->engine, NULL, error);
    episodes_close(episodes);
    if (ok)
        run_enter(run, PHASE_FINISHED);
    return ok && journal_flush(run->journal, error);
}

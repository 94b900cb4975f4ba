// Starts tasks up to episodes.concurrency, keeps their time, and collects those that end.
#include "coordinator/tasks/episode_rollout.h"

#include <math.h>

#include "common/base/clock.h"
#include "coordinator/data/messages.h"
#include "coordinator/http/endpoint.h"
#include "coordinator/tasks/rewarding.h"
#include "coordinator/tasks/rollout.h"

enum {
    MAX_FAILED_BATCHES = 3, // in a row, with every episode failing
    MAX_WARNINGS = 3,       // about the failures of one batch
};

struct episode_service {
    struct episodes *episodes;
    struct http_endpoint *endpoint;
    json_t *end_texts;
    bool has_succeeded; // an episode has, in this start
    int failed_batches;
    bool warned_of_reward;
};

// Adjacent trajectories that one process runs.
struct agent_task {
    int64_t id;
    size_t first;
    double seconds; // that its program has had to itself, with no turn being sampled
};

struct episode_rollout {
    struct run *run;
    struct trajectories *batch;
    const struct config_generation *settings;
    struct rewarding rewarding;
    size_t task_size;
    struct episode **episodes; // [batch->count], NULL unless under way
    ARRAY(struct agent_task) tasks;
    size_t started, failed; // trajectories
    const struct trajectory *last_failed;
    bool has_fault; // the user's code has ended the job
};

static json_t *end_texts(const struct models *models) {
    json_t *texts = json_array();
    for (int32_t i = 0; i < models->end_tokens.count; i++) {
        struct buffer text = {0};
        tokenizer_decode(models->tokenizer, &models->end_tokens.ids[i], 1, DECODE_KEEP_SPECIAL,
                         &text);
        json_array_append_new(texts, json_stringn(text.data, text.bytes));
        buffer_free(&text);
    }
    return texts;
}

bool episode_service_open(struct run *run, struct error *error) {
    const struct setup *setup = run->setup;
    if (!setup->agents)
        return true;
    struct episode_service *service = run->episodes = NEW(struct episode_service, 1);
    service->end_texts = end_texts(run->models);
    service->episodes = episodes_open(
        &(struct episodes_options){.loop = run->loop,
                                   .sampler = run->sampler,
                                   .journal = run->journal,
                                   .tokenizer = run->models->tokenizer,
                                   .response_template = run->config->model.response_template,
                                   .end_tokens = run->models->end_tokens,
                                   .vocabulary = setup->job.stores[0].shape.vocabulary,
                                   .max_positions = setup->job.plan.max_positions},
        error);
    if (!service->episodes)
        return false;
    if (agents_traits(setup->agents).needs_calls && !episodes_parse_calls(service->episodes)) {
        error_set(
            error,
            "the job has tools, and the model's chat template shows no known way to call one");
        return error_hint(error,
                          "set model.chat_template to one with tools, as examples/calculator does, "
                          "or describe its calls in model.response_template");
    }
    service->endpoint =
        endpoint_open(&(struct endpoint_options){run->loop, service->episodes, ENDPOINT_LOOPBACK,
                                                 run->config->model.path},
                      error);
    return service->endpoint != NULL;
}

void episode_service_close(struct run *run) {
    struct episode_service *service = run->episodes;
    if (!service)
        return;
    endpoint_close(service->endpoint);
    episodes_close(service->episodes);
    json_decref(service->end_texts);
    free(service);
    run->episodes = NULL;
}

static json_t *describe_task(const struct episode_rollout *rollout, size_t first) {
    const struct episode_service *service = rollout->run->episodes;
    const struct config_generation *settings = rollout->settings;
    json_t *api_keys = json_array();
    for (size_t i = first; i < first + rollout->task_size; i++)
        json_array_append_new(api_keys, json_string(episode_api_key(rollout->episodes[i])));
    return json_pack("{ss ss so so s{sf sf sI sf sI} sO}", "base_url",
                     endpoint_base_url(service->endpoint), "model",
                     rollout->run->config->model.path, "api_keys", api_keys, "sample",
                     rewarding_describe_prompt(&rollout->rewarding, first), "sampling",
                     "temperature", settings->temperature, "top_p", settings->top_p, "top_k",
                     (json_int_t)settings->top_k, "min_p", settings->min_p, "max_tokens",
                     (json_int_t)settings->max_new_tokens, "end_texts", service->end_texts);
}

static bool start_task(struct episode_rollout *rollout, struct error *error) {
    const struct run *run = rollout->run;
    size_t first = rollout->started;
    const struct trajectory *trajectory = &rollout->batch->items[first];
    if (agents_traits(run->setup->agents).needs_messages &&
        !json_is_array(trajectory->text.prompt)) {
        error_set(
            error,
            "row %lld: the prompt is raw text, and tools and TRL's environments need messages",
            (long long)trajectory->row);
        return error_hint(error, "give a list of messages, or set data.chat to true");
    }
    json_t *variables = messages_variables(trajectory->text.columns, error);
    if (!variables)
        return error_context(error, "row %lld", (long long)trajectory->row);
    if (config_has_agent(run->config)) // which alone says what tools it can run
        json_object_del(variables, "tools");
    for (; rollout->started < first + rollout->task_size; rollout->started++, trajectory++)
        rollout->episodes[rollout->started] =
            episode_begin(run->episodes->episodes,
                          &(struct episode_options){
                              .key = rollout_key(run, trajectory),
                              .settings = rollout->settings,
                              .max_turns = rollout->settings->max_turns,
                              .variables = variables,
                              .max_positions = setup_positions(
                                  run->setup, rollout->settings == &run->config->eval.generation)});
    json_decref(variables);
    int64_t id = agents_start(run->setup->agents, describe_task(rollout, first));
    ARRAY_PUSH(&rollout->tasks, (struct agent_task){.id = id, .first = first});
    return true;
}

static bool has_room(const struct episode_rollout *rollout) {
    size_t wanted = (rollout->tasks.count + 1) * rollout->task_size;
    return !rollout->tasks.count || wanted <= (size_t)rollout->run->config->episodes.concurrency;
}

static void fail_episode(struct episode_rollout *rollout, size_t index, const char *cause) {
    struct trajectory *trajectory = &rollout->batch->items[index];
    trajectory_fail(trajectory, cause);
    rewarding_skip(&rollout->rewarding, index);
    rollout->last_failed = trajectory;
    journal_event(rollout->run->journal, "failed_episode",
                  json_pack("{sI si ss}", "row", (json_int_t)trajectory->row, "sample",
                            trajectory->number, "cause", cause));
    if (++rollout->failed <= MAX_WARNINGS)
        journal_warning(rollout->run->journal, "row %lld: an episode is left out: %s",
                        (long long)trajectory->row, cause);
}

// What is wrong with an episode whose program has ended by itself, or NULL.
static const char *find_fault(struct episode_rollout *rollout, struct episode_counts counts,
                              const json_t *outcome) {
    const struct config *config = rollout->run->config;
    struct episode_service *service = rollout->run->episodes;
    const char *no_reward = json_string_value(json_object_get(outcome, "no_reward"));
    if (!counts.turns)
        return "its program ended without a turn of the model's";
    if (no_reward && task_needs_rewards(config->task) && config->rewards.count == 1)
        return no_reward;
    if (no_reward && !service->warned_of_reward)
        journal_warning(rollout->run->journal, "the reward \"agent\" is null, as %s", no_reward);
    service->warned_of_reward |= no_reward != NULL;
    return NULL;
}

// An agent that has been refused a turn at a limit may well end with an exception. Leaving such
// episodes out would hide the longest ones from training, so they count as truncated instead.
static void end_episode(struct episode_rollout *rollout, size_t index, const json_t *outcome,
                        bool timed_out) {
    struct episode *episode = rollout->episodes[index];
    episode_end(episode);
    struct episode_counts counts = episode_counts(episode);
    const char *failure = json_string_value(json_object_get(outcome, "failure"));
    bool is_cut_short = failure && !timed_out && config_has_agent(rollout->run->config) &&
                        (counts.out_of_tokens || counts.out_of_turns) && counts.turns;
    if (!failure || is_cut_short)
        failure = find_fault(rollout, counts, outcome);
    if (failure) {
        fail_episode(rollout, index, failure);
    } else {
        struct trajectory *trajectory = &rollout->batch->items[index];
        trajectory_take_episode(trajectory, episode);
        const json_t *errors = json_object_get(outcome, "tool_errors");
        if (errors)
            trajectory->episode->tool_errors = (int32_t)json_integer_value(errors);
        if (is_cut_short)
            trajectory->finish = FINISH_LENGTH;
        rewarding_submit_episode(&rollout->rewarding, index, outcome);
    }
    episode_free(episode);
    rollout->episodes[index] = NULL;
    journal_advance(rollout->run->journal, 1);
}

// `ended` is as agents_next gives it.
static void end_task(struct episode_rollout *rollout, struct agent_task *task, const json_t *ended,
                     bool timed_out) {
    const json_t *outcomes = json_object_get(ended, "episodes");
    for (size_t i = 0; i < rollout->task_size; i++)
        end_episode(rollout, task->first + i, outcomes ? json_array_get(outcomes, i) : ended,
                    timed_out);
    *task = rollout->tasks.items[--rollout->tasks.count];
}

static void collect_tasks(struct episode_rollout *rollout) {
    for (json_t *ended; (ended = agents_next(rollout->run->setup->agents)); json_decref(ended)) {
        struct agent_task *task = rollout->tasks.items;
        while (task->id != json_integer_value(json_object_get(ended, "id")))
            task++;
        end_task(rollout, task, ended, false);
    }
}

static bool is_waiting(const struct episode_rollout *rollout, const struct agent_task *task) {
    for (size_t i = task->first; i < task->first + rollout->task_size; i++)
        if (episode_is_waiting(rollout->episodes[i]))
            return true;
    return false;
}

// A slow or dead gend must not change which episodes are trained on, so its time is not counted.
static void charge_time(struct episode_rollout *rollout, double seconds) {
    double limit = rollout->run->config->episodes.timeout_seconds;
    for (size_t i = rollout->tasks.count; i-- > 0;) {
        struct agent_task *task = &rollout->tasks.items[i];
        task->seconds += is_waiting(rollout, task) ? 0 : seconds;
        if (task->seconds <= limit)
            continue;
        agents_cancel(rollout->run->setup->agents, task->id);
        json_t *ended = json_pack(
            "{so}", "failure",
            json_sprintf(
                "its program has run for longer than episodes.timeout_seconds, which is %g",
                limit));
        end_task(rollout, task, ended, true);
        json_decref(ended);
    }
}

static bool poll_agents(void *context, struct error *error) {
    struct episode_rollout *rollout = context;
    bool ok = agents_poll(rollout->run->setup->agents, error);
    rollout->has_fault |= !ok;
    return ok;
}

static bool run_tasks(struct episode_rollout *rollout, struct error *error) {
    struct run *run = rollout->run;
    for (double before = clock_now();
         rollout->started < rollout->batch->count || rollout->tasks.count;) {
        while (rollout->started < rollout->batch->count && has_room(rollout))
            if (!start_task(rollout, error))
                return false;
        if (!poll_agents(rollout, error) || !event_loop_run_once(run->loop, error))
            return false;
        episodes_advance(run->episodes->episodes);
        collect_tasks(rollout);
        // After a longer gap this process has not been serving, which is no fault of a program's.
        double now = clock_now();
        charge_time(rollout, fmin(now - before, 20 * EVENT_LOOP_TICK_SECONDS));
        before = now;
    }
    return true;
}

static bool check_failures(const struct episode_rollout *rollout, struct error *error) {
    struct episode_service *service = rollout->run->episodes;
    bool all_failed = rollout->failed == rollout->batch->count;
    service->has_succeeded |= !all_failed;
    service->failed_batches = all_failed ? service->failed_batches + 1 : 0;
    if (service->has_succeeded && service->failed_batches < MAX_FAILED_BATCHES)
        return true;
    error_set(error, "row %lld: %s", (long long)rollout->last_failed->row,
              rollout->last_failed->episode->failure);
    if (service->has_succeeded)
        error_context(error, "every episode of %d batches in a row has failed", MAX_FAILED_BATCHES);
    else
        error_context(error, "every episode of the first batch has failed");
    return error_hint(error, "mend that, and the same command resumes");
}

bool episode_rollout_run(struct run *run, struct trajectories *batch,
                         const struct config_generation *settings, struct error *error) {
    struct agents *agents = run->setup->agents;
    struct episode_rollout rollout = {.run = run,
                                      .batch = batch,
                                      .settings = settings,

                                      .task_size =
                                          agents_traits(agents).takes_groups ? batch->group : 1,
                                      .episodes = NEW(struct episode *, batch->count)};
    event_loop_add_descriptor(run->loop, agents_descriptor(agents),
                              (struct event_handler){poll_agents, &rollout});
    bool ok = rewarding_begin(&rollout.rewarding, run, batch, error) &&
              run_tasks(&rollout, error) && check_failures(&rollout, error);
    event_loop_remove(run->loop, &rollout);
    // Nothing has been updated yet, so the job may be saved as it is after a reward's failure.
    run->reward_failed = !ok && (rollout.has_fault || rollout.failed == batch->count);
    for (size_t i = 0; i < rollout.tasks.count; i++)
        agents_cancel(agents, rollout.tasks.items[i].id);
    for (size_t i = 0; i < batch->count; i++)
        episode_free(rollout.episodes[i]);
    free(rollout.episodes);
    ARRAY_FREE(&rollout.tasks);
    rewarding_free(&rollout.rewarding);
    return ok;
}

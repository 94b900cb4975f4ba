// Tasks that run in Python, behind episode_pool.py.
#include <stdio.h>

#include "common/base/clock.h"
#include "coordinator/agents/backend.h"
#include "coordinator/rewards/interpreter.h"
#include "coordinator/rewards/reply.h"

static const char tool_schema[] = {
#include "tool_schema.inc"
    0};
static const char timed_calls[] = {
#include "timed_calls.inc"
    0};
static const char mcp_gateway[] = {
#include "mcp_gateway.inc"
    0};
static const char toolbox[] = {
#include "toolbox.inc"
    0};
static const char turn_loops[] = {
#include "turn_loops.inc"
    0};
static const char episode_programs[] = {
#include "episode_programs.inc"
    0};
static const char episode_pool[] = {
#include "episode_pool.inc"
    0};

#define MODULE(name) \
    { #name, name }
static const struct python_module modules[] = {
    MODULE(tool_schema), MODULE(timed_calls),      MODULE(mcp_gateway),  MODULE(toolbox),
    MODULE(turn_loops),  MODULE(episode_programs), MODULE(episode_pool), {0}};

struct pool {
    struct child_process process;
    ARRAY(int64_t) tasks; // the ids of those under way
};

static json_t *describe_tool(const struct config_tool *tool) {
    json_t *words = json_array();
    for (size_t i = 0; i < tool->mcp.count; i++)
        json_array_append_new(words, json_string(tool->mcp.items[i]));
    return json_pack("{ss? ss? so sf}", "python", tool->python, "verl", tool->verl, "mcp", words,
                     "timeout_seconds", tool->timeout_seconds);
}

static json_t *describe_program(const struct config *config) {
    json_t *tools = json_array(), *rewards = json_array();
    for (size_t i = 0; i < config->tools.count; i++)
        json_array_append_new(tools, describe_tool(&config->tools.items[i]));
    for (size_t i = 0; config->environment.python && i < config->rewards.count; i++)
        if (config->rewards.items[i].form == FORM_PYTHON)
            json_array_append_new(rewards, interpreter_describe_reward(&config->rewards.items[i]));
    return json_pack("{so so ss? sf ss?}", "tools", tools, "rewards", rewards, "environment",
                     config->environment.python, "timeout_seconds",
                     config->environment.timeout_seconds, "agent", config->agent.python);
}

static bool await_line(const struct agents *agents, struct child_process *process,
                       struct error *error) {
    double deadline = clock_now() + IMPORT_SECONDS;
    while (clock_now() < deadline) {
        if (agents->stop_signal())
            return error_set(error, "stopped by signal %d", agents->stop_signal());
        enum process_event event = process_wait(process, -1, clock_now(), error);
        if (event != PROCESS_LATE)
            return event == PROCESS_ANSWERED;
    }
    return error_set(error, "loading has not finished after %g seconds", IMPORT_SECONDS);
}

static bool start_pool(struct agents *agents, struct error *error) {
    const struct config_episodes *settings = &agents->config->episodes;
    struct pool *pool = agents->state;
    struct python_program program = {settings->interpreter, settings->directory, "episodes",
                                     modules};
    if (!interpreter_start(&pool->process, &program, describe_program(agents->config), -1, error) ||
        !await_line(agents, &pool->process, error))
        return false;
    agents_watch(agents, &pool->process, 0);
    json_t *reply = reply_parse(&pool->process.line);
    const char *failure = json_string_value(json_object_get(reply, "failure"));
    bool ok = failure ? error_set(error, "%s", failure)
                      : interpreter_check_reply(&pool->process, reply, error);
    agents->traits = (struct agent_traits){
        .takes_groups = json_is_true(json_object_get(reply, "takes_groups")),
        .gives_reward = json_is_true(json_object_get(reply, "gives_reward")),
        .needs_messages = json_is_true(json_object_get(reply, "needs_messages")),
        .needs_calls = json_is_true(json_object_get(reply, "needs_calls"))};
    json_decref(reply);
    return ok;
}

static bool pool_open(struct agents *agents, struct error *error) {
    agents->state = NEW(struct pool, 1);
    return start_pool(agents, error);
}

static void pool_close(struct agents *agents) {
    struct pool *pool = agents->state;
    process_kill(&pool->process);
    ARRAY_FREE(&pool->tasks);
    free(pool);
}

static bool pool_start(struct agents *agents, int64_t id, json_t *task, struct error *error) {
    (void)error;
    struct pool *pool = agents->state;
    json_object_set_new(task, "id", json_integer(id));
    process_send(&pool->process, task);
    ARRAY_PUSH(&pool->tasks, id);
    return true;
}

// Returns whether it was under way.
static bool forget_task(struct pool *pool, int64_t id) {
    for (size_t i = 0; i < pool->tasks.count; i++) {
        if (pool->tasks.items[i] == id) {
            pool->tasks.items[i] = pool->tasks.items[--pool->tasks.count];
            return true;
        }
    }
    return false;
}

static void pool_cancel(struct agents *agents, int64_t id) {
    struct pool *pool = agents->state;
    if (!forget_task(pool, id) || !pool->process.pid)
        return;
    json_t *request = json_pack("{sIsb}", "id", (json_int_t)id, "cancel", true);
    process_send(&pool->process, request);
    json_decref(request);
}

static bool take_answer(struct agents *agents, struct error *error) {
    struct pool *pool = agents->state;
    json_t *reply = reply_parse(&pool->process.line);
    bool ok = interpreter_check_reply(&pool->process, reply, error);
    if (ok && forget_task(pool, json_integer_value(json_object_get(reply, "id"))))
        json_array_append(agents->ended, reply);
    json_decref(reply);
    return ok;
}

// Its workers have gone with it. Their tasks are not run again, which would repeat calls of tools.
// `error` says how it died.
static bool restart(struct agents *agents, struct error *error) {
    struct pool *pool = agents->state;
    fprintf(stderr, "warning: the process that starts episodes has died, and is started again\n");
    for (size_t i = 0; i < pool->tasks.count; i++)
        agents_fail_task(agents, pool->tasks.items[i], error->message);
    pool->tasks.count = 0;
    process_kill(&pool->process);
    return start_pool(agents, error) ||
           error_context(error, "the process died, and does not start again");
}

static bool pool_poll(struct agents *agents, const int64_t *ready, size_t count,
                      struct error *error) {
    (void)ready;
    (void)count;
    struct pool *pool = agents->state;
    enum process_event event;
    while ((event = process_wait(&pool->process, -1, 0, error)) == PROCESS_ANSWERED)
        if (!take_answer(agents, error))
            return false;
    return event == PROCESS_DIED ? restart(agents, error) : event == PROCESS_LATE;
}

const struct agent_backend pool_backend = {pool_open, pool_start, pool_cancel, pool_poll,
                                           pool_close};

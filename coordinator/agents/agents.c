// Chooses a back end, and gathers its processes' pipes behind one descriptor.
#include "coordinator/agents/agents.h"

#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "coordinator/agents/backend.h"
#include "coordinator/text/utf8.h"

enum { MAX_EVENTS = 256 };

static const char *key_of(const struct config *config) {
    if (config_has_agent(config))
        return "agent";
    if (!config->environment.python)
        return "tools";
    return config->tools.count ? "tools and environment" : "environment";
}

static bool check_reward(const struct agents *agents, struct error *error) {
    const struct config *config = agents->config;
    bool is_only_source = config->environment.python && config->rewards.count == 1;
    if (!task_needs_rewards(config->task) || !is_only_source || agents->traits.gives_reward)
        return true;
    error_set(error, "it has no method get_reward, and the job has no rewards");
    return error_hint(error, "add one of the two");
}

struct agents *agents_open(const struct config *config, int (*stop_signal)(void),
                           struct error *error) {
    // An episode has a process's pipes here or in the pool, and connections to the HTTP API.
    process_raise_file_limit(PROCESS_OPEN_FILES * config->episodes.concurrency);
    struct agents *agents = NEW(struct agents, 1);
    *agents =
        (struct agents){.config = config,
                        .stop_signal = stop_signal,
                        .backend = config->agent.command.count ? &command_backend : &pool_backend,
                        .epoll = epoll_create1(EPOLL_CLOEXEC),
                        .ended = json_array()};
    if (agents->backend->open(agents, error) &&
        (agents->epoll >= 0 || error_system(error, "cannot watch its processes")) &&
        check_reward(agents, error))
        return agents;
    error_context(error, "%s", key_of(config));
    agents_close(agents);
    return NULL;
}

void agents_close(struct agents *agents) {
    if (!agents)
        return;
    agents->backend->close(agents);
    json_decref(agents->ended);
    close(agents->epoll);
    free(agents);
}

struct agent_traits agents_traits(const struct agents *agents) {
    return agents->traits;
}

void agents_watch(struct agents *agents, const struct child_process *process, int64_t tag) {
    const struct {
        int descriptor;
        uint32_t events;
    } pipes[] = {{process->input, EPOLLOUT | EPOLLET}, // it nearly always has room
                 {process->output, EPOLLIN},
                 {process->errors, EPOLLIN}};
    for (size_t i = 0; i < COUNT_OF(pipes); i++)
        epoll_ctl(agents->epoll, EPOLL_CTL_ADD, pipes[i].descriptor,
                  &(struct epoll_event){.events = pipes[i].events, .data.u64 = (uint64_t)tag});
}

void agents_fail_task(struct agents *agents, int64_t id, const char *cause) {
    struct buffer text = {0}; // a process's last words may be any bytes
    utf8_append_mended(&text, cause, strlen(cause));
    json_array_append_new(agents->ended,
                          json_pack("{sIss}", "id", (json_int_t)id, "failure", text.data));
    buffer_free(&text);
}

int64_t agents_start(struct agents *agents, json_t *task) {
    int64_t id = agents->next_id++;
    if (!agents->has_failed)
        agents->has_failed = !agents->backend->start(agents, id, task, &agents->failure);
    json_decref(task);
    return id;
}

void agents_cancel(struct agents *agents, int64_t id) {
    agents->backend->cancel(agents, id);
    for (size_t i = json_array_size(agents->ended); i-- > 0;)
        if (json_integer_value(json_object_get(json_array_get(agents->ended, i), "id")) == id)
            json_array_remove(agents->ended, i);
}

int agents_descriptor(const struct agents *agents) {
    return agents->epoll;
}

bool agents_poll(struct agents *agents, struct error *error) {
    struct epoll_event events[MAX_EVENTS];
    int64_t ready[MAX_EVENTS];
    size_t count = 0;
    for (int found = epoll_wait(agents->epoll, events, MAX_EVENTS, 0); (int)count < found; count++)
        ready[count] = (int64_t)events[count].data.u64;
    if (!agents->has_failed)
        agents->has_failed = !agents->backend->poll(agents, ready, count, &agents->failure);
    if (!agents->has_failed)
        return true;
    *error = agents->failure;
    return error_context(error, "%s", key_of(agents->config));
}

json_t *agents_next(struct agents *agents) {
    json_t *next = json_incref(json_array_get(agents->ended, 0));
    json_array_remove(agents->ended, 0);
    return next;
}

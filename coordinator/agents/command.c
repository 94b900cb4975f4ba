// The agent that is a command, started for each episode. Its last line of output is its reward.
#include <math.h>
#include <string.h>

#include "common/base/clock.h"
#include "coordinator/agents/backend.h"
#include "coordinator/rewards/reply.h"
#include "coordinator/text/utf8.h"

// A death wakes no one, so all the commands are looked at this often.
static const double tick_seconds = 0.04;

enum { LINES_AT_ONCE = 4096 }; // so that one that prints without end holds up no other

struct command {
    int64_t id;
    struct child_process process;
    struct buffer last_line; // that is not blank
};

struct commands {
    struct command *items;
    size_t count, capacity;
    double next_tick;
};

static bool commands_open(struct agents *agents, struct error *error) {
    (void)error;
    agents->state = NEW(struct commands, 1);
    agents->traits.gives_reward = true;
    return true;
}

static void remove_command(struct commands *commands, struct command *command) {
    process_kill(&command->process);
    buffer_free(&command->last_line);
    *command = commands->items[--commands->count];
}

static void commands_close(struct agents *agents) {
    struct commands *commands = agents->state;
    while (commands->count)
        remove_command(commands, commands->items);
    ARRAY_FREE(commands);
    free(commands);
}

static bool commands_start(struct agents *agents, int64_t id, json_t *task, struct error *error) {
    const struct config *config = agents->config;
    const json_t *api_key = json_array_get(json_object_get(task, "api_keys"), 0);
    char *variables[] = {
        text_format("OPENAI_BASE_URL=%s", json_string_value(json_object_get(task, "base_url"))),
        text_format("OPENAI_API_KEY=%s", json_string_value(api_key)), NULL};
    struct command command = {.id = id};
    bool ok = process_start(&command.process, config->agent.command.items,
                            (const char *const *)variables, config->episodes.directory, -1, error);
    free(variables[0]);
    free(variables[1]);
    if (!ok)
        return false;
    process_send(&command.process, json_object_get(json_object_get(task, "sample"), "row"));
    process_end_input(&command.process);
    agents_watch(agents, &command.process, id);
    ARRAY_PUSH((struct commands *)agents->state, command);
    return true;
}

static struct command *find_command(const struct commands *commands, int64_t id) {
    for (size_t i = 0; i < commands->count; i++)
        if (commands->items[i].id == id)
            return &commands->items[i];
    return NULL;
}

static void commands_cancel(struct agents *agents, int64_t id) {
    struct command *command = find_command(agents->state, id);
    if (command)
        remove_command(agents->state, command);
}

static void keep_line(struct command *command, const struct buffer *line) {
    if (strspn(line->data, " \t\r") == line->bytes)
        return;
    buffer_clear(&command->last_line);
    utf8_append_mended(&command->last_line, line->data, line->bytes);
}

static json_t *outcome_of(const struct command *command) {
    double value = NAN;
    json_t *extras = NULL;
    if (!command->last_line.bytes || reply_read_reward(&command->last_line, &value, &extras))
        return json_pack("{s{s{soso*}}}", "scores", "agent", "value",
                         isfinite(value) ? json_real(value) : json_null(), "extras", extras);
    struct error quoted;
    reply_quote("the last line that it printed is not a reward", &command->last_line, &quoted);
    return json_pack("{s{}ss}", "scores", "no_reward", quoted.message);
}

static void advance(struct agents *agents, struct command *command) {
    struct error end;
    enum process_event event = PROCESS_ANSWERED;
    for (int i = 0; i < LINES_AT_ONCE && event == PROCESS_ANSWERED; i++) {
        event = process_wait(&command->process, -1, 0, &end);
        if (event == PROCESS_ANSWERED)
            keep_line(command, &command->process.line);
    }
    if (event == PROCESS_ANSWERED || event == PROCESS_LATE)
        return;
    if (command->process.has_succeeded) {
        keep_line(command, process_unread(&command->process));
        json_array_append_new(agents->ended, json_pack("{sIs[o]}", "id", (json_int_t)command->id,
                                                       "episodes", outcome_of(command)));
    } else {
        agents_fail_task(agents, command->id, end.message);
    }
    remove_command(agents->state, command);
}

static bool commands_poll(struct agents *agents, const int64_t *ready, size_t count,
                          struct error *error) {
    (void)error;
    struct commands *commands = agents->state;
    for (size_t i = 0; i < count; i++) {
        struct command *command = find_command(commands, ready[i]);
        if (command)
            advance(agents, command);
    }
    if (clock_now() < commands->next_tick)
        return true;
    for (size_t i = commands->count; i-- > 0;) // from the end, as one that has ended is replaced
        advance(agents, &commands->items[i]);
    commands->next_tick = clock_now() + tick_seconds;
    return true;
}

const struct agent_backend command_backend = {commands_open, commands_start, commands_cancel,
                                              commands_poll, commands_close};

// The reward that is a program, which answers a line of JSON for each sample.
#include <string.h>

#include "coordinator/rewards/program.h"
#include "coordinator/rewards/reply.h"

static bool start(struct scorer *scorer, struct child_process *process, struct error *error) {
    const struct config_reward *reward = scorer->reward;
    return process_start(process, reward->command.items, NULL, reward->directory, scorer->stop,
                         error);
}

// A line too many would shift every later reward to the wrong sample.
static bool check_silent(struct child_process *process, struct error *error) {
    struct buffer *unread = process_unread(process);
    if (strspn(unread->data, " \t\r\n") == unread->bytes) {
        buffer_clear(unread);
        return true;
    }
    reply_quote("it wrote more than one line for a sample", unread, error);
    return error_hint(error, "print anything but the reward to standard error");
}

static bool send_sample(struct child_process *process, const struct call *call,
                        struct error *error) {
    if (!check_silent(process, error))
        return false;
    const json_t *sample = json_array_get(call->samples, 0);
    json_t *row = json_object_get(sample, "row"), *prompt = json_object_get(row, "prompt");
    if (!json_is_string(prompt) && !json_is_array(prompt))
        prompt = json_object_get(sample, "prompt");
    json_t *request = json_pack("{sO sO sO sO*}", "prompt", prompt, "completion",
                                json_object_get(sample, "completion"), "row", row, "messages",
                                json_object_get(sample, "messages"));
    process_send(process, request);
    json_decref(request);
    return true;
}

static bool read_reply(const struct buffer *line, struct call *call, struct error *error) {
    json_t *extras;
    bool ok = reply_read_reward(line, call->values, &extras);
    json_array_append_new(call->extras, extras);
    if (ok)
        return true;
    reply_quote("its answer is not a reward", line, error);
    return error_hint(error, "write a number, null or {\"reward\": NUMBER} on one line, and print "
                             "anything else to standard error");
}

static bool receive_value(struct child_process *process, struct call *calls, struct call **call,
                          struct error *error) {
    *call = calls;
    return check_silent(process, error) && read_reply(&process->line, *call, error);
}

static bool command_open(struct scorer *scorer, struct error *error) {
    static const struct protocol protocol = {
        start, send_sample, receive_value,
        "a command must flush its output after each line; if it is only slow, raise the reward's "
        "timeout_seconds"};
    return program_open(scorer, &protocol, error);
}

const struct scorer_form command_form = {command_open, program_score, program_close,
                                         PROCESS_OPEN_FILES};

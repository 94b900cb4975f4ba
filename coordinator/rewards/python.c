// The reward that is a Python function, behind bridge.py.
#include <math.h>

#include "common/base/clock.h"
#include "coordinator/rewards/program.h"
#include "coordinator/rewards/reply.h"

enum { MAX_ASYNC_CALLS = 256 }; // under way in one process

// Importing a large package from a network disk can take minutes, however quick each call is.
static const double import_seconds = 300;

static const char bridge_source[] = {
#include "bridge.inc"
    0};

// The bridge arrives on standard input, which keeps it and `kwargs` out of process listings. Its
// own imports must not find the user's files, such as a random.py.
static const char loader[] = "import sys; sys.path = [folder for folder in sys.path if folder]; "
                             "import json; setup = json.loads(input()); "
                             "exec(compile(setup['source'], '<baton>', 'exec'))";

static bool refuse_line(const struct reward_process *process, struct error *error) {
    return reply_quote("the interpreter wrote something unexpected", &process->line, error);
}

// Any answer may be {"error", "hint"}.
static bool check_reply(const struct reward_process *process, json_t *reply, struct error *error) {
    const char *message, *hint;
    if (json_unpack(reply, "{ssss}", "error", &message, "hint", &hint) != 0)
        return json_is_object(reply) || refuse_line(process, error);
    error_set(error, "%s", message);
    return error_hint(error, "%s", hint);
}

static bool await_import(const struct config_reward *reward, struct reward_process *process,
                         struct error *error) {
    double seconds = fmax(import_seconds, reward->timeout_seconds);
    enum process_event event = process_wait(process, -1, clock_now() + seconds, error);
    if (event != PROCESS_LATE)
        return event == PROCESS_ANSWERED;
    error_set(error, "importing it has not finished after %g seconds", seconds);
    return error_hint(error, "if it is only slow, set the reward's timeout_seconds above that");
}

static bool start(struct scorer *scorer, struct reward_process *process, struct error *error) {
    static const char *const styles[] = {[STYLE_TRL] = "trl",
                                         [STYLE_VERL] = "verl",
                                         [STYLE_OPENRLHF] = "openrlhf",
                                         [STYLE_AUTO] = NULL};
    const struct config_reward *reward = scorer->reward;
    const char *arguments[] = {reward->interpreter, "-B", "-u", "-c", loader, reward->python, NULL};
    if (!process_start(process, arguments, reward->directory, scorer->stop, error))
        return false;
    json_t *setup = json_pack("{ssss?sO?}", "source", bridge_source, "style", styles[reward->style],
                              "kwargs", reward->kwargs);
    process_send(process, setup);
    json_decref(setup);
    if (!await_import(reward, process, error))
        return false;
    json_t *reply = reply_parse(&process->line);
    bool ok = check_reply(process, reply, error);
    scorer->takes_groups = json_is_true(json_object_get(reply, "takes_groups"));
    scorer->needs = json_incref(json_object_get(reply, "needs"));
    scorer->capacity = json_is_true(json_object_get(reply, "is_async")) ? MAX_ASYNC_CALLS : 1;
    json_decref(reply);
    return ok;
}

static bool send_samples(struct reward_process *process, const struct call *call,
                         struct error *error) {
    (void)error;
    json_t *request = json_pack("{sIsO}", "id", (json_int_t)call->id, "samples", call->samples);
    process_send(process, request);
    json_decref(request);
    return true;
}

static bool read_values(const json_t *reply, struct call *call) {
    const json_t *values = json_object_get(reply, "values");
    for (size_t i = 0; i < json_array_size(call->samples); i++)
        if (!reply_number(json_array_get(values, i), &call->values[i]))
            return false;
    json_array_extend(call->extras, json_object_get(reply, "extras"));
    return true;
}

static bool receive_values(struct reward_process *process, struct call *calls, struct call **call,
                           struct error *error) {
    json_t *reply = reply_parse(&process->line);
    const json_t *id = json_object_get(reply, "id");
    struct call *answered = calls;
    while (answered && !(json_is_integer(id) && json_integer_value(id) == answered->id))
        answered = answered->next;
    *call = answered ? answered : calls;
    bool ok = check_reply(process, reply, error) &&
              ((answered && read_values(reply, answered)) || refuse_line(process, error));
    json_decref(reply);
    return ok;
}

static bool python_open(struct scorer *scorer, struct error *error) {
    static const struct protocol protocol = {
        start, send_samples, receive_values,
        "if the function is only slow, raise the reward's timeout_seconds"};
    return program_open(scorer, &protocol, error);
}

const struct scorer_form python_form = {python_open, program_score, program_close,
                                        PROCESS_OPEN_FILES};

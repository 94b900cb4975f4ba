// The reward that is a Python function, behind bridge.py.
#include <math.h>
#include <string.h>
#include <xxhash.h>

#include "common/base/clock.h"
#include "common/base/file.h"
#include "coordinator/rewards/interpreter.h"
#include "coordinator/rewards/program.h"
#include "coordinator/rewards/reply.h"

enum { MAX_ASYNC_CALLS = 256 }; // under way in one process

static bool await_import(const struct config_reward *reward, struct child_process *process,
                         struct error *error) {
    double seconds = fmax(IMPORT_SECONDS, reward->timeout_seconds);
    enum process_event event = process_wait(process, -1, clock_now() + seconds, error);
    if (event != PROCESS_LATE)
        return event == PROCESS_ANSWERED;
    error_set(error, "importing it has not finished after %g seconds", seconds);
    return error_hint(error, "if it is only slow, set the reward's timeout_seconds above that");
}

// A process that is started again reads the file anew, and one job must not score by two versions.
static bool check_unchanged(struct scorer *scorer, struct error *error) {
    const char *target = scorer->reward->python;
    char *path = text_format("%.*s", (int)(strrchr(target, ':') - target), target);
    struct buffer source = {0};
    bool is_file = path[0] == '/' && file_read(path, SIZE_MAX, &source, &(struct error){0});
    uint64_t digest = is_file ? XXH3_64bits(source.data, source.bytes) : 0;
    bool ok = !scorer->source_digest || digest == scorer->source_digest;
    if (!ok) {
        error_set(error, "%s has changed since the job started", path);
        error_hint(error, "the same command resumes with the new code");
    }
    scorer->source_digest = digest;
    buffer_free(&source);
    free(path);
    return ok;
}

static bool start(struct scorer *scorer, struct child_process *process, struct error *error) {
    const struct config_reward *reward = scorer->reward;
    if (!check_unchanged(scorer, error))
        return false;
    json_t *setup = interpreter_describe_reward(reward);
    json_object_set_new(setup, "environments", json_boolean(scorer->has_environments));
    struct python_program program = {reward->interpreter, reward->directory, reward->python, NULL};
    if (!interpreter_start(process, &program, setup, scorer->stop, error))
        return false;
    if (!await_import(reward, process, error))
        return false;
    json_t *reply = reply_parse(&process->line);
    bool ok = interpreter_check_reply(process, reply, error);
    scorer->takes_groups = json_is_true(json_object_get(reply, "takes_groups"));
    scorer->needs = json_incref(json_object_get(reply, "needs"));
    scorer->capacity = json_is_true(json_object_get(reply, "is_async")) ? MAX_ASYNC_CALLS : 1;
    json_decref(reply);
    return ok;
}

static bool send_samples(struct child_process *process, const struct call *call,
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

static bool receive_values(struct child_process *process, struct call *calls, struct call **call,
                           struct error *error) {
    json_t *reply = reply_parse(&process->line);
    const json_t *id = json_object_get(reply, "id");
    struct call *answered = calls;
    while (answered && !(json_is_integer(id) && json_integer_value(id) == answered->id))
        answered = answered->next;
    *call = answered ? answered : calls;
    bool ok =
        interpreter_check_reply(process, reply, error) &&
        ((answered && read_values(reply, answered)) || interpreter_refuse_line(process, error));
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

// The rewards that run in a child process: a command, and a Python function behind bridge.py.
#include <math.h>
#include <string.h>

#include "coordinator/rewards/child.h"
#include "coordinator/rewards/reply.h"
#include "coordinator/rewards/scorer.h"

// Importing a large package from a network disk can take minutes, however quick each call is.
static const double import_seconds = 300;

static const char bridge_source[] = {
#include "bridge.inc"
    0};

static bool start(struct scorer *scorer, const char *const *arguments, struct error *error) {
    scorer->state = NEW(struct child, 1);
    return child_start(scorer->state, arguments, scorer->reward->directory, scorer->stop, error);
}

static void program_close(struct scorer *scorer) {
    child_end(scorer->state);
    free(scorer->state);
}

static bool command_open(struct scorer *scorer, struct error *error) {
    return start(scorer, scorer->reward->command.items, error);
}

static bool read_command_reply(const struct buffer *line, double *value, json_t *extras,
                               struct error *error) {
    char *end;
    *value = strtod(line->data, &end); // takes "nan", "inf" and ".5" too, as programs print them
    if (end > line->data && end + strspn(end, " \t\r") == line->data + line->bytes)
        return true;
    json_t *reply = reply_parse(line);
    bool ok = reply_number(json_is_object(reply) ? json_object_get(reply, "reward") : reply, value);
    json_object_del(reply, "reward");
    json_array_append(extras, reply);
    json_decref(reply);
    if (ok)
        return true;
    reply_quote("its answer is not a reward", line, error);
    return error_hint(error, "write a number, null or {\"reward\": NUMBER} on one line, and print "
                             "anything else to standard error");
}

static bool command_score(struct scorer *scorer, const json_t *samples, double *values,
                          struct error *error) {
    struct child *child = scorer->state;
    const json_t *sample = json_array_get(samples, 0);
    json_t *row = json_object_get(sample, "row"), *prompt = json_object_get(row, "prompt");
    if (!json_is_string(prompt) && !json_is_array(prompt))
        prompt = json_object_get(sample, "prompt");
    json_t *request = json_pack("{sOsOsO}", "prompt", prompt, "completion",
                                json_object_get(sample, "completion"), "row", row);
    bool ok = child_ask(child, request, scorer->reward->timeout_seconds, error) &&
              read_command_reply(&child->line, values, scorer->extras, error);
    json_decref(request);
    return ok;
}

// Releases `request`. Returns the bridge's answer, unless that is {"error", "hint"}.
static json_t *ask_bridge(struct child *child, json_t *request, double seconds,
                          struct error *error) {
    bool answered = child_ask(child, request, seconds, error);
    json_decref(request);
    if (!answered)
        return NULL;
    json_t *reply = reply_parse(&child->line);
    const char *message, *hint;
    if (json_unpack(reply, "{ssss}", "error", &message, "hint", &hint) == 0) {
        error_set(error, "%s", message);
        error_hint(error, "%s", hint);
    } else if (json_is_object(reply)) {
        return reply;
    } else {
        reply_quote("the interpreter wrote something unexpected", &child->line, error);
    }
    json_decref(reply);
    return NULL;
}

static bool python_open(struct scorer *scorer, struct error *error) {
    static const char *const styles[] = {[STYLE_TRL] = "trl",
                                         [STYLE_VERL] = "verl",
                                         [STYLE_OPENRLHF] = "openrlhf",
                                         [STYLE_AUTO] = NULL};
    // The bridge arrives on standard input, which keeps it and `kwargs` out of process listings.
    static const char loader[] = "import json; setup = json.loads(input()); "
                                 "exec(compile(setup['source'], '<baton>', 'exec'))";
    const struct config_reward *reward = scorer->reward;
    const char *arguments[] = {reward->interpreter, "-B", "-u", "-c", loader, reward->python, NULL};
    if (!start(scorer, arguments, error))
        return false;
    json_t *setup = json_pack("{ssss?sO?}", "source", bridge_source, "style", styles[reward->style],
                              "kwargs", reward->kwargs);
    json_t *reply =
        ask_bridge(scorer->state, setup, fmax(import_seconds, reward->timeout_seconds), error);
    if (!reply)
        return false;
    scorer->takes_groups = json_is_true(json_object_get(reply, "takes_groups"));
    scorer->needs = json_incref(json_object_get(reply, "needs"));
    json_decref(reply);
    return true;
}

static bool python_score(struct scorer *scorer, const json_t *samples, double *values,
                         struct error *error) {
    struct child *child = scorer->state;
    json_t *reply =
        ask_bridge(child, json_incref((json_t *)samples), scorer->reward->timeout_seconds, error);
    bool ok = reply != NULL;
    for (size_t i = 0; ok && i < json_array_size(samples); i++)
        ok = reply_number(json_array_get(json_object_get(reply, "values"), i), &values[i]) ||
             reply_quote("the interpreter wrote something unexpected", &child->line, error);
    json_array_extend(scorer->extras, json_object_get(reply, "extras"));
    json_decref(reply);
    return ok;
}

const struct scorer_form command_form = {command_open, command_score, program_close};
const struct scorer_form python_form = {python_open, python_score, program_close};

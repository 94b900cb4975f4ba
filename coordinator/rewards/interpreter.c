// The modules arrive on standard input, which keeps them and the setup out of process listings.
#include "coordinator/rewards/interpreter.h"

#include "coordinator/rewards/reply.h"

static const char user_code_source[] = {
#include "user_code.inc"
    0};
static const char bridge_source[] = {
#include "bridge.inc"
    0};

// Their imports must not find the user's files, such as a random.py, nor the user's imports them.
static const char loader[] = "import sys\n"
                             "sys.path = [folder for folder in sys.path if folder]\n"
                             "import json, types\n"
                             "sources, setup = json.loads(input())\n"
                             "for name, source in sources.items():\n"
                             "    module = sys.modules[name] = types.ModuleType(name)\n"
                             "    exec(compile(source, '<baton>', 'exec'), vars(module))\n"
                             "modules = [sys.modules.pop(name) for name in sources]\n"
                             "module.main(setup)";

bool interpreter_start(struct child_process *process, const struct python_program *program,
                       json_t *setup, int stop, struct error *error) {
    json_t *sources = json_pack("{ssss}", "user_code", user_code_source, "bridge", bridge_source);
    for (const struct python_module *module = program->modules; module && module->name; module++)
        json_object_set_new(sources, module->name, json_string(module->source));
    json_t *first_line = json_pack("[oo]", sources, setup);
    const char *arguments[] = {program->interpreter, "-B", "-u", "-c", loader,
                               program->argument,    NULL};
    bool ok = process_start(process, arguments, NULL, program->directory, stop, error);
    if (ok)
        process_send(process, first_line);
    json_decref(first_line);
    return ok;
}

json_t *interpreter_describe_reward(const struct config_reward *reward) {
    static const char *const styles[] = {[STYLE_TRL] = "trl",
                                         [STYLE_VERL] = "verl",
                                         [STYLE_OPENRLHF] = "openrlhf",
                                         [STYLE_AUTO] = NULL};
    return json_pack("{ss ss ss? sO? sf}", "name", reward->name, "python", reward->python, "style",
                     styles[reward->style], "kwargs", reward->kwargs, "timeout_seconds",
                     reward->timeout_seconds);
}

bool interpreter_refuse_line(const struct child_process *process, struct error *error) {
    return reply_quote("the interpreter wrote something unexpected", &process->line, error);
}

bool interpreter_check_reply(const struct child_process *process, json_t *reply,
                             struct error *error) {
    const char *message, *hint;
    if (json_unpack(reply, "{ssss}", "error", &message, "hint", &hint) != 0)
        return json_is_object(reply) || interpreter_refuse_line(process, error);
    error_set(error, "%s", message);
    return error_hint(error, "%s", hint);
}

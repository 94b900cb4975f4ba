// Learns a template's dialect: spells short conversations in each way, and looks at what comes out.
#include <string.h>

#include "coordinator/text/dialect.h"

// The conversations are JSON with ' for ". ALPHA and OMEGA must come out.
#define QUESTION "{'role': 'user', 'content': 'Why?'}"
#define TWO_PARTS "[{'type': 'text', 'text': 'ALPHA'}, {'type': 'text', 'text': 'OMEGA'}]"
#define CALL_MEMBERS(name, arguments)                                                 \
    "'role': 'assistant', 'content': '', 'tool_calls': [{'id': 'abcdefghi', 'type': " \
    "'function', 'function': {'name': '" name "', 'arguments': " arguments "}}]"
#define CALL(name, arguments) "{" CALL_MEMBERS(name, arguments) "}"
#define SCHEMA(name, description)                                                    \
    "{'name': '" name "', 'description': '" description "', 'parameters': {'type': " \
    "'object', 'properties': {'key': {'type': 'string', 'description': 'A key.'}}, " \
    "'required': ['key']}}"
#define THOUGHT THINK_OPEN "ALPHA" THINK_CLOSE "OMEGA"

struct prober {
    const struct jinja_template *template;
    json_t *variables;
    struct jinja_output output;
};

static json_t *parse(const char *text) {
    char *json = text_copy(text);
    for (char *quote = json; (quote = strchr(quote, '\''));)
        *quote = '"';
    json_t *value = json_loads(json, 0, NULL);
    INVARIANT(value);
    free(json);
    return value;
}

static bool wrote(const struct prober *prober, const char *text) {
    return strstr(prober->output.text.data, text) != NULL;
}

static bool wrote_both(const struct prober *prober) {
    return wrote(prober, "ALPHA") && wrote(prober, "OMEGA");
}

static bool render(struct prober *prober, const struct dialect *dialect, const char *conversation) {
    json_t *given = parse(conversation), *messages = json_array();
    for (size_t index = 0; index < json_array_size(given); index++)
        json_array_append_new(messages, dialect_spell(dialect, json_array_get(given, index)));
    json_decref(given);
    json_object_set_new(prober->variables, "messages", messages);
    struct error ignored;
    return jinja_render(prober->template, prober->variables, 0, &prober->output, &ignored);
}

static bool takes(struct prober *prober, const struct dialect *dialect, const char *conversation) {
    return render(prober, dialect, conversation) && wrote_both(prober);
}

// The conversation in which a message of each family is tried, before and after that message.
static const char *const settings[][2] = {
    [FAMILY_USER] = {"", ""},
    [FAMILY_ASSISTANT] = {QUESTION ",", ""},
    [FAMILY_SYSTEM] = {"", "," QUESTION},
    [FAMILY_TOOL] = {QUESTION "," CALL("find", "{'key': 'a'}") ",", ""},
};

static bool takes_content(struct prober *prober, struct dialect trial, size_t index,
                          enum form form) {
    const struct message_role *role = &message_roles[index];
    trial.content[index] = form;
    char *conversation = text_format(
        "[%s {'role': '%s', 'content': %s%s} %s]", settings[role->family][0], role->name,
        form == FORM_DATA ? "[{'ALPHA': 'OMEGA'}]" : TWO_PARTS,
        role->family == FAMILY_TOOL ? ", 'name': 'find', 'tool_call_id': 'abcdefghi'" : "",
        settings[role->family][1]);
    bool ok = takes(prober, &trial, conversation);
    free(conversation);
    if (form == FORM_DATA)
        return ok && wrote(prober, "\"ALPHA\"");
    // A template that knows no parts prints the list itself.
    return ok && !wrote(prober, "'text'") && !wrote(prober, "\"text\"");
}

static void learn_content(struct prober *prober, struct dialect *dialect, enum role_family family) {
    enum form last = family == FAMILY_TOOL ? FORM_DATA : FORM_ONE_PART;
    for (size_t index = 0; index < MESSAGE_ROLES; index++)
        for (unsigned form = FORM_STRING; message_roles[index].family == family && form <= last;
             form <<= 1)
            if (takes_content(prober, *dialect, index, form))
                dialect->content[index] |= form;
}

static bool takes_call(struct prober *prober, const struct dialect *trial) {
    if (!takes(prober, trial, "[" QUESTION "," CALL("ALPHA", "{'key': 'OMEGA'}") "]"))
        return false;
    bool quoted_twice = wrote(prober, "\\\"key"), in_python = wrote(prober, "{'key'");
    return !quoted_twice && !in_python && !(trial->no_text == FORM_NULL && wrote(prober, "None"));
}

// A template with a notation of its own for arguments may still copy a string into its place.
static bool writes_arguments_alike(struct prober *prober, struct dialect trial) {
    char *texts[2];
    for (size_t index = 0; index < COUNT_OF(texts); index++) {
        trial.arguments = index ? FORM_STRING : FORM_DATA;
        takes_call(prober, &trial);
        char *end = texts[index] = text_copy(prober->output.text.data);
        for (const char *at = prober->output.text.data; *at; at++)
            if (*at != ' ')
                *end++ = *at;
        *end = '\0';
    }
    bool alike = strcmp(texts[0], texts[1]) == 0;
    free(texts[0]);
    free(texts[1]);
    return alike;
}

static void learn_calls(struct prober *prober, struct dialect *dialect, bool flat) {
    static const enum form no_texts[] = {FORM_STRING, FORM_NULL, FORM_ABSENT};
    static const enum form arguments[] = {FORM_STRING, FORM_DATA};
    struct dialect trial = *dialect;
    trial.flat_calls = flat;
    for (size_t text = 0; text < COUNT_OF(no_texts); text++) {
        for (size_t form = 0; form < COUNT_OF(arguments); form++) {
            trial.no_text = no_texts[text];
            trial.arguments = arguments[form];
            if (!takes_call(prober, &trial))
                continue;
            dialect->no_text |= trial.no_text;
            dialect->arguments |= trial.arguments;
            dialect->flat_calls = flat;
        }
    }
    if (dialect->arguments == (FORM_STRING | FORM_DATA) &&
        !writes_arguments_alike(prober, *dialect))
        dialect->arguments = FORM_DATA;
}

// It changes a thought that the content holds, or writes an empty one where the content has none.
static bool parses_thoughts(struct prober *prober, const struct dialect *dialect) {
    if (render(prober, dialect,
               "[" QUESTION ", {'role': 'assistant', 'content': '" THOUGHT "'}]") &&
        !wrote(prober, THOUGHT))
        return true;
    bool ok = render(prober, dialect, "[" QUESTION ", {'role': 'assistant', 'content': 'OMEGA'}]");
    const char *question = ok ? strstr(prober->output.text.data, "Why?") : NULL;
    return question && strstr(question, THINK_OPEN);
}

static void learn_reasoning(struct prober *prober, struct dialect *dialect) {
    dialect->parses_thoughts = parses_thoughts(prober, dialect);
    // Some templates write reasoning only when asked to.
    json_object_set_new(prober->variables, "enable_thinking", json_true());
    json_object_set_new(prober->variables, "thinking", json_true());
    static const char *const conversations[] = {
        "[" QUESTION ", {'role': 'assistant', 'reasoning': 'ALPHA', 'content': 'OMEGA'}]",
        "[" QUESTION ", {'reasoning': 'ALPHA', " CALL_MEMBERS("OMEGA", "{}") "}]"};
    for (dialect->reasoning = REASONING_FIELD; dialect->reasoning < REASONING_INLINE;
         dialect->reasoning++)
        for (size_t index = 0; index < COUNT_OF(conversations); index++)
            if (takes(prober, dialect, conversations[index]) && !wrote(prober, "'thinking'"))
                return;
    dialect->reasoning = dialect->has_think_tags ? REASONING_INLINE : REASONING_NONE;
}

static void set_tools(struct prober *prober, const char *tools) {
    json_object_set_new(prober->variables, "tools", parse(tools));
}

struct dialect dialect_learn(const struct jinja_template *template, const char *source,
                             bool with_tools, json_t *variables) {
    static const char tools[] = "[{'type': 'function', 'function': " SCHEMA("find", "Finds.") "}]";
    struct prober prober = {.template = template, .variables = json_copy(variables)};
    struct dialect dialect = {.has_think_tags =
                                  strstr(source, THINK_OPEN) || strstr(source, THINK_CLOSE)};
    json_object_set_new(prober.variables, "add_generation_prompt", json_false());
    if (with_tools)
        set_tools(&prober, tools);
    learn_content(&prober, &dialect, FAMILY_USER);
    learn_content(&prober, &dialect, FAMILY_ASSISTANT);
    learn_content(&prober, &dialect, FAMILY_SYSTEM);
    set_tools(&prober, "[" SCHEMA("ALPHA", "OMEGA") "]");
    dialect.flat_tools = takes(&prober, &dialect, "[" QUESTION "]");
    set_tools(&prober, "[{'type': 'function', 'function': " SCHEMA("ALPHA", "OMEGA") "}]");
    dialect.has_tools = takes(&prober, &dialect, "[" QUESTION "]") || dialect.flat_tools;
    set_tools(&prober, tools);
    learn_calls(&prober, &dialect, false);
    if (!dialect.arguments)
        learn_calls(&prober, &dialect, true);
    learn_content(&prober, &dialect, FAMILY_TOOL);
    learn_reasoning(&prober, &dialect);
    jinja_output_free(&prober.output);
    json_decref(prober.variables);
    return dialect;
}

// Loads a tokenizer's chat templates, and renders messages through the one that applies.
#include "coordinator/text/chat.h"

#include <string.h>
#include <xxhash.h>

#include "coordinator/text/parts.h"

static bool is_identifier(const char *name) {
    return *name && strspn(name, "0123456789") == 0 &&
           strspn(name, JINJA_NAME_CHARACTERS) == strlen(name);
}

// transformers stores no chat_template_kwargs, so a saved template starts with a line that sets
// them.
static bool export_template(struct chat_template *template, const struct tokenizer_files *files,
                            struct error *error) {
    struct buffer source = {0};
    buffer_append(&source, "", 0);
    bool ok = true;
    const char *name;
    json_t *value;
    json_object_foreach(files->template_variables, name, value) {
        buffer_printf(&source, "{%% if %s is undefined or %s is none %%}{%% set %s = ", name, name,
                      name);
        ok = ok &&
             (is_identifier(name) || error_set(error, "\"%s\" cannot name a variable", name)) &&
             jinja_append_literal(&source, value, error);
        buffer_printf(&source, " %%}{%% endif %%}\n");
    }
    if (strncmp(template->file->source, source.data, source.bytes) == 0)
        source.bytes = 0;
    buffer_append(&source, template->file->source, strlen(template->file->source));
    template->exported = source.data;
    return ok || error_context(error, "chat_template_kwargs");
}

bool chat_load(struct chat *chat, const struct tokenizer_files *files, struct error *error) {
    chat->clock = chat_clock_now();
    chat->variables = json_pack("{sn sn}", "tools", "documents");
    json_object_update(chat->variables, files->roles);
    json_object_update(chat->variables, files->template_variables);
    chat->count = files->templates.count;
    chat->templates = NEW(struct chat_template, chat->count);
    for (size_t index = 0; index < chat->count; index++) {
        struct chat_template *template = &chat->templates[index];
        template->file = &files->templates.items[index];
        template->parsed = jinja_parse(template->file->source, &template->fault);
        if (template->parsed) {
            bool with_tools = strcmp(template->file->name, TEMPLATE_TOOL_USE) == 0;
            template->dialect = dialect_learn(template->parsed, template->file->source, with_tools,
                                              chat->variables);
        } else {
            error_context(&template->fault, "%s", template->file->origin);
            error_hint(&template->fault, "set model.chat_template to a template without this");
        }
        if (!export_template(template, files, error))
            return false;
    }
    return true;
}

void chat_free(struct chat *chat) {
    for (size_t index = 0; index < chat->count; index++) {
        jinja_free(chat->templates[index].parsed);
        free(chat->templates[index].exported);
    }
    free(chat->templates);
    json_decref(chat->variables);
}

bool chat_has_template(const struct tokenizer *tokenizer) {
    return tokenizer->chat.count > 0;
}

int64_t chat_clock_now(void) {
    time_t now = time(NULL);
    struct tm date;
    return now + localtime_r(&now, &date)->tm_gmtoff;
}

void chat_set_clock(struct tokenizer *tokenizer, int64_t clock) {
    tokenizer->chat.clock = clock;
}

static const struct chat_template *find_template(const struct chat *chat, const char *name) {
    for (size_t index = 0; index < chat->count; index++)
        if (strcmp(chat->templates[index].file->name, name) == 0)
            return &chat->templates[index];
    return NULL;
}

static uint64_t digest_template(const struct chat_template *template, json_t *roles) {
    if (!template)
        return 0;
    const char *source = template->exported, *role;
    uint64_t digest = XXH3_64bits(source, strlen(source));
    json_t *token;
    json_object_foreach(roles, role, token) {
        if (strstr(source, role))
            digest += XXH3_64bits_withSeed(json_string_value(token), json_string_length(token),
                                           XXH3_64bits(role, strlen(role)));
    }
    return digest;
}

uint64_t chat_digest(const struct tokenizer *tokenizer) {
    const struct chat *chat = &tokenizer->chat;
    json_t *roles = tokenizer->files.roles;
    // The factor tells the two apart.
    return digest_template(find_template(chat, TEMPLATE_DEFAULT), roles) +
           3 * digest_template(find_template(chat, TEMPLATE_TOOL_USE), roles);
}

static void explain_lack(const struct tokenizer *tokenizer, struct error *error) {
    const struct chat *chat = &tokenizer->chat;
    if (chat->count == 0) {
        error_set(error, "the tokenizer in %s has no chat template", tokenizer->files.origin);
        error_hint(error,
                   "set model.chat_template, or give the rows as strings, with data.chat false");
        return;
    }
    error_set(error, "the tokenizer in %s has no chat template named \"" TEMPLATE_DEFAULT "\"",
              tokenizer->files.origin);
    error_hint(error, "set model.chat_template to the file or the text of the one to use");
}

const struct chat_template *chat_choose(const struct tokenizer *tokenizer,
                                        const json_t *own_variables, struct error *error) {
    const struct chat *chat = &tokenizer->chat;
    const json_t *tools = json_object_get(own_variables, "tools");
    bool has_tools = !json_is_null(tools ? tools : json_object_get(chat->variables, "tools"));
    const struct chat_template *template =
        has_tools ? find_template(chat, TEMPLATE_TOOL_USE) : NULL;
    if (!template)
        template = find_template(chat, TEMPLATE_DEFAULT);
    if (template && template->parsed)
        return template;
    if (template)
        *error = template->fault;
    else
        explain_lack(tokenizer, error);
    return NULL;
}

bool chat_template_render(const struct tokenizer *tokenizer, const json_t *messages,
                          const json_t *own_variables, enum chat_ending ending,
                          struct jinja_output *output, struct error *error) {
    const struct chat *chat = &tokenizer->chat;
    const struct chat_template *template = chat_choose(tokenizer, own_variables, error);
    if (!template)
        return false;
    if (json_array_size(messages) == 0)
        return error_set(error, "a conversation must be a list of at least one message");
    for (size_t index = 0; index < json_array_size(messages); index++)
        if (!json_is_string(json_object_get(json_array_get(messages, index), "role")))
            return error_set(error, "message %zu has no \"role\"", index + 1);
    // Only the reference count of `messages` changes, and jansson does that atomically.
    json_t *variables =
        json_pack("{sO sb}", "messages", messages, "add_generation_prompt", ending == CHAT_PROMPT);
    json_object_update_missing(variables, (json_t *)own_variables);
    json_object_update_missing(variables, chat->variables);
    bool ok = jinja_render(template->parsed, variables, chat->clock, output, error);
    json_decref(variables);
    return ok || error_context(error, "%s", template->file->origin);
}

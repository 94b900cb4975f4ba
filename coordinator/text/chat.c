// Renders conversations through a tokenizer's chat template.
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
static bool export_template(struct chat_template *chat, const struct tokenizer_files *files,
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
    if (strncmp(files->template_source, source.data, source.bytes) == 0)
        source.bytes = 0;
    buffer_append(&source, files->template_source, strlen(files->template_source));
    chat->exported = source.data;
    return ok || error_context(error, "chat_template_kwargs");
}

bool chat_template_load(struct chat_template *chat, const struct tokenizer_files *files,
                        struct error *error) {
    if (!files->template_source) {
        error_set(&chat->fault, "the tokenizer in %s has no chat template", files->origin);
        error_hint(&chat->fault,
                   "set model.chat_template, or give the rows as strings, with data.chat false");
        return true;
    }
    chat->now = time(NULL);
    chat->variables = json_pack("{sn sn}", "tools", "documents");
    json_object_update(chat->variables, files->roles);
    json_object_update(chat->variables, files->template_variables);
    chat->parsed = jinja_parse(files->template_source, &chat->fault);
    if (!chat->parsed) {
        error_context(&chat->fault, "%s", files->template_origin);
        error_hint(&chat->fault, "set model.chat_template to a template without this");
    }
    return export_template(chat, files, error);
}

void chat_template_free(struct chat_template *chat) {
    jinja_free(chat->parsed);
    json_decref(chat->variables);
    free(chat->exported);
}

bool chat_has_template(const struct tokenizer *tokenizer) {
    return tokenizer->files.template_source;
}

uint64_t chat_digest(const struct tokenizer *tokenizer) {
    const char *source = tokenizer->chat.exported, *role;
    if (!source)
        return 0;
    uint64_t digest = XXH3_64bits(source, strlen(source));
    json_t *token;
    json_object_foreach(tokenizer->files.roles, role, token) {
        if (strstr(source, role))
            digest += XXH3_64bits_withSeed(json_string_value(token), json_string_length(token),
                                           XXH3_64bits(role, strlen(role)));
    }
    return digest;
}

bool chat_template_render(const struct tokenizer *tokenizer, const json_t *messages,
                          const json_t *own_variables, enum chat_ending ending,
                          struct jinja_output *output, struct error *error) {
    const struct chat_template *chat = &tokenizer->chat;
    if (!chat->parsed) {
        *error = chat->fault;
        return false;
    }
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
    bool ok = jinja_render(chat->parsed, variables, chat->now, output, error);
    json_decref(variables);
    return ok || error_context(error, "%s", tokenizer->files.template_origin);
}

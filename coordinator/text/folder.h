// Reads a tokenizer's files, in any of their forms, into one form.
#pragma once

#include "coordinator/text/templates.h"
#include "coordinator/text/tokenizer.h"

enum { TOKENIZER_ROLES = 7 };
extern const char *const tokenizer_roles[TOKENIZER_ROLES]; // such as "eos_token"

bool tokenizer_role_is_standard(const char *role); // one of those, and not a model's own

struct tokenizer_files {
    char *origin;        // what an error about the description names
    json_t *description; // as tokenizer.json, with every special token among its added_tokens
    json_t *roles;       // {"eos_token": "</s>", ...}, for the roles that have a token
    json_t *settings; // tokenizer_config.json, with reals for integers and its class's padding_side

    struct template_files templates;
    json_t *template_variables; // chat_template_kwargs; an object
};

// Fills in zeroed `files`, which are to be freed even after a failure.
bool tokenizer_files_read(struct tokenizer_files *files, const char *folder,
                          const struct tokenizer_overrides *overrides, struct error *error);
void tokenizer_files_free(struct tokenizer_files *files);

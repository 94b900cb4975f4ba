// The inside of a tokenizer, for the files that implement tokenizer.h and chat.h.
#pragma once

#include "coordinator/text/added.h"
#include "coordinator/text/bpe.h"
#include "coordinator/text/chat.h"
#include "coordinator/text/dialect.h"
#include "coordinator/text/folder.h"
#include "coordinator/text/jinja/template.h"
#include "coordinator/text/pipeline.h"

struct chat_template {
    const struct template_file *file;
    struct jinja_template *parsed; // NULL when it is broken
    struct error fault;            // why it is NULL
    struct dialect dialect;
    char *exported; // the source, after lines that give chat_template_kwargs as defaults
};

struct chat {
    struct chat_template *templates; // one for each of the files' templates
    size_t count;
    json_t *variables; // the special tokens and chat_template_kwargs
    int64_t clock;     // one date for a whole job's prompts
};

struct tokenizer {
    struct tokenizer_files files; // less the vocabulary and the merges, which are large as JSON
    struct vocabulary vocabulary;
    struct bpe bpe;
    struct pipeline pipeline;
    struct added_set added_raw, added_normalized; // found before and after the normalizer
    struct chat chat;
    uint64_t digest;
};

// Fills in the zeroed `chat`. A template's faults are kept for when it is used.
bool chat_load(struct chat *chat, const struct tokenizer_files *files, struct error *error);
void chat_free(struct chat *chat);

// The template that transformers takes for a conversation with these variables, which may be NULL.
// Having none, or a broken one, is an error.
const struct chat_template *chat_choose(const struct tokenizer *tokenizer,
                                        const json_t *own_variables, struct error *error);

// Replaces `output` with what transformers' apply_chat_template gives. The text spells out its own
// special tokens, so it is encoded without ENCODE_ADD_SPECIAL.
bool chat_template_render(const struct tokenizer *tokenizer, const json_t *messages,
                          const json_t *own_variables, enum chat_ending ending,
                          struct jinja_output *output, struct error *error);

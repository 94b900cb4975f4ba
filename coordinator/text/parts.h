// The inside of a tokenizer, for the files that implement tokenizer.h and chat.h.
#pragma once

#include <time.h>

#include "coordinator/text/added.h"
#include "coordinator/text/bpe.h"
#include "coordinator/text/chat.h"
#include "coordinator/text/folder.h"
#include "coordinator/text/jinja/template.h"
#include "coordinator/text/pipeline.h"

struct chat_template {
    struct jinja_template *parsed; // NULL when there is none or it is broken
    struct error fault;            // why it is NULL
    json_t *variables;             // the special tokens and chat_template_kwargs
    char *exported;                // the source, after a line that gives those kwargs as defaults
    time_t now;                    // one date for a whole job's prompts
};

struct tokenizer {
    struct tokenizer_files files; // less the vocabulary and the merges, which are large as JSON
    struct vocabulary vocabulary;
    struct bpe bpe;
    struct pipeline pipeline;
    struct added_set added_raw, added_normalized; // found before and after the normalizer
    struct chat_template chat;
    uint64_t digest;
};

// Fills in the zeroed `chat`. A template's faults are kept for when it is used.
bool chat_template_load(struct chat_template *chat, const struct tokenizer_files *files,
                        struct error *error);
void chat_template_free(struct chat_template *chat);

// Replaces `output` with what transformers' apply_chat_template gives. The text spells out its own
// special tokens, so it is encoded without ENCODE_ADD_SPECIAL. Having no template is an error.
bool chat_template_render(const struct tokenizer *tokenizer, const json_t *messages,
                          const json_t *own_variables, enum chat_ending ending,
                          struct jinja_output *output, struct error *error);

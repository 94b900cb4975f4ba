// Conversations as tokens, through a tokenizer's chat template.
//
// `messages` is a JSON array of objects with at least a "role", and is only read. Any number of
// threads may call these at once.
#pragma once

#include "coordinator/text/tokenizer.h"

bool chat_has_template(const struct tokenizer *tokenizer);

// Equal for two tokenizers that render every conversation alike.
uint64_t chat_digest(const struct tokenizer *tokenizer);

// A template's strftime_now tells the time at which its tokenizer was opened. A job that resumes
// sets the clock of its first start instead, before anything is rendered. A clock is the local date
// and time in seconds from 1970, so it reads the same in any time zone.
int64_t chat_clock_now(void);
void chat_set_clock(struct tokenizer *tokenizer, int64_t clock);

enum chat_ending {
    CHAT_COMPLETE, // the messages alone
    CHAT_PROMPT,   // and then the header of an assistant turn: add_generation_prompt
};

// Tokens [start, end) are what the assistant says in messages[message]: after the turn's header, up
// to and including the token that ends the turn.
struct chat_turn {
    int32_t message, start, end;
};

// Empty when zeroed.
struct chat_encoding {
    ARRAY(int32_t) ids;
    ARRAY(struct chat_turn) turns; // in order; none is empty, and none overlaps another
};

void chat_encoding_free(struct chat_encoding *encoding);

// Replaces the contents of `encoding`. The ids are those of the whole conversation rendered once.
// With CHAT_PROMPT the assistant turns are not looked for, and `turns` is empty. `variables` is
// NULL, or an object of this conversation's own for the template, such as "tools".
bool chat_encode(const struct tokenizer *tokenizer, const json_t *messages, const json_t *variables,
                 enum chat_ending ending, struct chat_encoding *encoding, struct error *error);

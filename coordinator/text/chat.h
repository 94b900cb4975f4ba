// Conversations as tokens, through a tokenizer's chat template.
//
// Messages are objects in one form, to which messages_read brings those of data files. They are
// only read, and each is respelled as its template wants it.
//   role               any string; "developer" and "tool" are renamed where a template needs it
//   content            a string, or a list of {"type": "text", "text"}; any JSON in a tool's
//   result;
//                      null or missing beside calls
//   reasoning_content  a string; the content may hold it instead, between think tags
//   tool_calls         a list of {"type", "function": {"name", "arguments"}}, never empty; the
//                      arguments are an object or its JSON text
//   weight             0 in an assistant's turn that is only context
// Other members reach the template as they are. Any number of threads may call these at once.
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

// The token at which the model ends a turn under the template, which need not be the tokenizer's
// end token; or TOKEN_NONE, if there is no template or it ends turns with ordinary text.
int32_t chat_end_of_turn(const struct tokenizer *tokenizer);

enum chat_ending {
    CHAT_COMPLETE, // the messages alone
    CHAT_PROMPT,   // and then the header of an assistant turn: add_generation_prompt
    CHAT_CONTINUE, // with the last one left open: continue_final_message
};

struct chat_request {
    const json_t *messages;
    const json_t *variables; // NULL, or this conversation's own for the template, such as "tools"
    enum chat_ending ending;
    // With CHAT_COMPLETE. So many messages, and so many bytes of the next one's content, are
    // context.
    size_t context_messages, context_bytes;
    bool restores_reasoning; // of the last turn, under a template that cuts it from every turn
};

// Tokens [start, end) are what the assistant says in messages[message]: after the turn's header, up
// to and including the token that ends the turn.
struct chat_turn {
    int32_t message, start, end;
};

// What a template can leave out.
enum chat_part {
    CHAT_TEXT,
    CHAT_CALL,
    CHAT_TEXT_BESIDE_CALLS,
    CHAT_REASONING,
    CHAT_NAME, // of whoever speaks
    CHAT_LOSS, // on some of a turn, which it writes outside its generation block
    CHAT_TOOLS,
    CHAT_DOCUMENTS,
    CHAT_PARTS,
};

// Empty when zeroed.
struct chat_encoding {
    ARRAY(int32_t) ids;
    ARRAY(struct chat_turn) turns; // in order; none is empty, and none overlaps another
    // For each part, the number from 1 of the first message that loses it, or 0. What a template
    // drops from a turn only once others follow it is not counted.
    int32_t omitted[CHAT_PARTS];
    bool partial;   // one of `turns` has lost something in that way, such as its reasoning
    bool respelled; // the ids rest on more than the messages as given and the default template
};

void chat_encoding_free(struct chat_encoding *encoding);

// Replaces the contents of `encoding`. The ids are those of the whole conversation rendered once.
// `turns` are the assistant's that are not context; only CHAT_COMPLETE has any.
bool chat_encode(const struct tokenizer *tokenizer, const struct chat_request *request,
                 struct chat_encoding *encoding, struct error *error);

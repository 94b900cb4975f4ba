// The tokens between two sampled turns: the end of the first, the new messages, and the header of
// the next.
//
// They come from rendering a short conversation with and without the new messages. The whole
// history would not do, since templates such as Qwen3's rewrite earlier turns.
#pragma once

#include "common/model/end_tokens.h"
#include "coordinator/episodes/rendering.h"

struct suffix_request {
    const json_t *reply; // the sampled turn's message
    int32_t last_token;  // of that turn
    struct end_tokens end_tokens;
    const json_t *messages; // the new ones are those from `first` on
    size_t first;
    const json_t *variables;
    enum chat_ending ending;
};

// Replaces the ids in `suffix`. Returns false if the template gives no way to tell them.
bool suffix_encode(struct renderer renderer, const struct suffix_request *request,
                   struct chat_encoding *suffix);

// What the template writes between the generation prompt and the name of a called tool, and then
// `name`, in a conversation such as that of `chat`. Returns false if it writes no calls.
bool suffix_open_call(struct renderer renderer, const struct chat_request *chat, const char *name,
                      struct encoding *opening);

// Finds the assistant's turns in a rendered conversation.
#pragma once

#include "coordinator/text/marks.h"

// In bytes of the rendering. The closing, [body_end, end), is what of the text that ends a turn
// follows the body; only the tokens that lie wholly within it belong to the turn.
struct turn {
    size_t message;
    size_t start, body_end, end;
    bool declared; // by a generation block, so that it is exactly its body
};

// Empty when zeroed.
struct turns {
    struct turn *items;
    size_t count, capacity;
    bool interrupted;   // the template writes another message in the middle of a turn
    int32_t undeclared; // the number from 1 of a message that is partly outside its block, or 0
};

// Adds the turns that the request trains, in order. One that the template leaves out is missing.
bool turns_find(const struct rendered *rendered, const struct chat_request *request,
                struct turns *turns, struct error *error);

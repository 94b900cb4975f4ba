// A stretch of text on its way to becoming tokens, which remembers where its bytes came from.
#pragma once

#include "common/base/memory.h"

struct piece {
    const char *text; // valid UTF-8
    size_t bytes;
    const int32_t *origins; // [bytes] offsets in the caller's text; NULL when nobody wants them
    bool first;             // nothing of the caller's text comes before it
};

static inline struct piece piece_slice(struct piece piece, size_t start, size_t end) {
    return (struct piece){piece.text + start, end - start,
                          piece.origins ? piece.origins + start : NULL, piece.first && start == 0};
}

// The memory of a rewritten piece; empty when zeroed.
struct rewrite {
    struct buffer text;
    ARRAY(int32_t) origins;
};

// Each rewrites a piece that is not empty into `rewrite`, where the result lives until its next
// use.
struct piece piece_prepend(struct piece piece, const char *prefix, struct rewrite *rewrite);
struct piece piece_replace(struct piece piece, const char *from, const char *to,
                           struct rewrite *rewrite);
struct piece piece_compose(struct piece piece, struct rewrite *rewrite); // Unicode's NFC

void rewrite_free(struct rewrite *rewrite);

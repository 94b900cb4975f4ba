// Parses the part of Python's pickle format that torch.save uses. Nothing is imported or run: a
// call becomes a value that says what would have been called.
#pragma once

#include "common/base/memory.h"

enum { MAX_PICKLE_VALUES = 1 << 20, MAX_PICKLE_TEXT_BYTES = 512 };

enum pickle_kind {
    PICKLE_NONE,
    PICKLE_INTEGER,    // or a boolean
    PICKLE_OPAQUE,     // a real number, or an integer of more than 64 bits
    PICKLE_TEXT,       // `text`
    PICKLE_SEQUENCE,   // `items` of a tuple or a list
    PICKLE_DICTIONARY, // `items` are keys and values in turn
    PICKLE_GLOBAL,     // `text` is "module.name"
    PICKLE_CALL,       // of the global `text` on `argument`; `items` as for a dictionary
    PICKLE_REFERENCE   // to data outside the pickle, which `argument` identifies
};

// Values may share and contain each other.
struct pickle_value {
    enum pickle_kind kind;
    int64_t integer;
    const char *text;
    const struct pickle_value *argument;
    ARRAY(struct pickle_value *) items;
};

// Pickles that follow one another in memory. Set the first three fields, and zero the rest.
struct pickle_stream {
    const unsigned char *data;
    size_t bytes;
    bool (*is_known)(const char *global); // any other global is refused
    size_t position;
    bool exhausted; // the data ended inside a pickle
    ARRAY(struct pickle_value *) values;
    ARRAY(char *) texts;
};

// The next pickle's value, which lasts until the stream is freed.
const struct pickle_value *pickle_next(struct pickle_stream *stream, struct error *error);
void pickle_free(struct pickle_stream *stream);

// A sequence's item if it is there and of that kind, or else NULL. `sequence` may be any value or
// NULL.
const struct pickle_value *pickle_item(const struct pickle_value *sequence, size_t index,
                                       enum pickle_kind kind);

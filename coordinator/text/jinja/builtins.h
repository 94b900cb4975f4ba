// The filters, tests, methods and functions that a template can call.
#pragma once

#include "coordinator/text/jinja/tree.h"

struct call {
    json_t *subject; // what is filtered or tested, or owns the method; NULL for a function
    size_t count;
    json_t *arguments[JINJA_MAX_ARGUMENTS];
    const char *names[JINJA_MAX_ARGUMENTS]; // NULL for those given by position, which come first
    int variant;                            // the builtin's
};

// Puts the arguments in the order of `parameters`, with NULL for those that are not given.
bool call_bind(struct rendering *rendering, struct call *call, const char *callee,
               const char *const *parameters, size_t count);

enum builtin_use {
    USE_FILTER = 1 << 0,
    USE_TEST = 1 << 1,
    USE_STRING_METHOD = 1 << 2,
    USE_MAPPING_METHOD = 1 << 3,
    USE_FUNCTION = 1 << 4,
};

enum { BUILTIN_UNBOUND = -1 };

struct builtin {
    const char *name;
    enum builtin_use uses;
    json_t *(*run)(struct rendering *rendering, const struct call *call);
    int variant;  // tells apart the builtins that share `run`
    int required; // how many parameters must be given; BUILTIN_UNBOUND to get the arguments as they
                  // are
    const char *parameters[4];
};

// Each ends with a row that has no name.
extern const struct builtin string_builtins[], collection_builtins[], general_builtins[];

const struct builtin *builtin_find(enum builtin_use use, const char *name); // or NULL
json_t *builtin_call(struct rendering *rendering, enum builtin_use use, const char *name,
                     struct call *call);

// For an optional argument: whether it is there and not none, and whether it is there and true.
static inline bool is_given(const json_t *argument) {
    return argument && !json_is_null(argument);
}

static inline bool is_set(const json_t *argument) {
    return argument && value_is_true(argument);
}

// A width of indentation is a number of spaces, or the string itself.
struct text builtin_indentation(struct rendering *rendering, json_t *width);
json_t *builtin_join(struct rendering *rendering, json_t *items, struct text separator);

// Translates regular expressions from Oniguruma's dialect to PCRE2's.
#include "coordinator/text/pattern.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/base/text.h"

// PCRE2's own \s also matches U+180E.
#define SPACE "\\t-\\r\\x{85}\\p{Z}"

enum place { OUTSIDE_CLASS = 1, INSIDE_CLASS = 2, ANYWHERE = 3 };

static const struct rule {
    enum place place;
    const char *from, *to; // `to` is NULL for what has no equivalent
} rules[] = {
    {OUTSIDE_CLASS, "\\s", "[" SPACE "]"},
    {OUTSIDE_CLASS, "\\S", "[^" SPACE "]"},
    {INSIDE_CLASS, "\\s", SPACE},
    {INSIDE_CLASS, "\\S", "\\P{White_Space}"},
    {ANYWHERE, "\\v", "\\x0b"},
    {OUTSIDE_CLASS, "{,", "{0,"},
    {ANYWHERE, "\\w", NULL},
    {ANYWHERE, "\\W", NULL},
    {ANYWHERE, "\\h", NULL},
    {ANYWHERE, "\\H", NULL},
    {OUTSIDE_CLASS, "\\b", NULL},
    {OUTSIDE_CLASS, "\\B", NULL},
    {OUTSIDE_CLASS, "(?m", NULL},
    {OUTSIDE_CLASS, "}+", NULL}, // after a count: repeats it there, is possessive here
    {INSIDE_CLASS, "&&", NULL},
    {INSIDE_CLASS, "[^", NULL},
    {INSIDE_CLASS, "[:", NULL},
};

static const struct rule *find_rule(const char *at, enum place place) {
    for (size_t index = 0; index < COUNT_OF(rules); index++)
        if ((rules[index].place & place) && text_starts_with(at, rules[index].from))
            return &rules[index];
    return NULL;
}

// The length of an escape such as \. or \p{L}.
static size_t escape_bytes(const char *at) {
    if (at[1] == '\0')
        return 1;
    return strchr("pPx", at[1]) && at[2] == '{' && strchr(at, '}') ? strcspn(at, "}") + 1 : 2;
}

static bool translate(const char *source, struct buffer *pattern, struct error *error) {
    int depth = 0; // of classes: Oniguruma nests them, meaning their union, and BLOOM relies on it
    for (const char *at = source; *at;) {
        const struct rule *rule = find_rule(at, depth ? INSIDE_CLASS : OUTSIDE_CLASS);
        if (rule && !rule->to)
            return error_set(error, "%s in the pattern %.200s is not supported", rule->from,
                             source);
        size_t bytes = rule ? strlen(rule->from) : *at == '\\' ? escape_bytes(at) : 1;
        bool nested = (*at == '[' && depth++ > 0) || (*at == ']' && depth > 0 && --depth > 0);
        if (rule)
            buffer_append(pattern, rule->to, strlen(rule->to));
        else if (!nested)
            buffer_append(pattern, at, bytes);
        at += bytes;
    }
    return true;
}

pcre2_code *pattern_compile(const char *source, bool literal, struct error *error) {
    struct buffer pattern = {0};
    buffer_append(&pattern, source, literal ? strlen(source) : 0);
    pcre2_code *code = NULL;
    if (literal || translate(source, &pattern, error)) {
        int fault;
        size_t offset;
        uint32_t options = PCRE2_UTF | (literal ? PCRE2_LITERAL : PCRE2_UCP | PCRE2_MULTILINE);
        code =
            pcre2_compile((PCRE2_SPTR)pattern.data, pattern.bytes, options, &fault, &offset, NULL);
        if (code) {
            pcre2_jit_compile(code, PCRE2_JIT_COMPLETE); // without it, matching is only slower
        } else {
            PCRE2_UCHAR cause[256];
            pcre2_get_error_message(fault, cause, sizeof cause);
            error_set(error, "the pattern %.200s is not valid: %s", source, cause);
        }
    }
    buffer_free(&pattern);
    return code;
}

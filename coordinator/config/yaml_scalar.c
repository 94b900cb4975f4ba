// Tells null, booleans and numbers from text.
#include "coordinator/config/yaml_scalar.h"

#include <errno.h>
#include <yaml.h>

#include "common/base/memory.h"
#include "common/base/text.h"

#define STANDARD_TAG "tag:yaml.org,2002:"
#define DIGITS "0123456789"

static bool is_among(const char *text, const char *const *words) {
    while (*words && strcmp(text, *words) != 0)
        words++;
    return *words != NULL;
}
#define IS_AMONG(text, ...) is_among(text, (const char *const[]){__VA_ARGS__, NULL})

static bool is_made_of(const char *text, const char *characters) {
    return text[0] && !text[strspn(text, characters)];
}

static const char *after_sign(const char *text) {
    return text + (text[0] == '-' || text[0] == '+');
}

// Each of these returns NULL for a text of another type, and for a number that JSON cannot hold.

static json_t *as_null(const char *text) {
    return IS_AMONG(text, "", "~", "null", "Null", "NULL") ? json_null() : NULL;
}

static json_t *as_boolean(const char *text) {
    if (IS_AMONG(text, "true", "True", "TRUE"))
        return json_true();
    return IS_AMONG(text, "false", "False", "FALSE") ? json_false() : NULL;
}

// One that is too large is left to as_real.
static json_t *as_integer(const char *text) {
    bool octal = text_starts_with(text, "0o") && is_made_of(text + 2, "01234567");
    bool hexadecimal = text_starts_with(text, "0x") && is_made_of(text + 2, DIGITS "abcdefABCDEF");
    if (!octal && !hexadecimal && !is_made_of(after_sign(text), DIGITS))
        return NULL;
    errno = 0;
    long long number =
        octal || hexadecimal ? strtoll(text + 2, NULL, octal ? 8 : 16) : strtoll(text, NULL, 10);
    return errno == ERANGE ? NULL : json_integer(number);
}

static bool is_real(const char *text) {
    char *end;
    (void)strtod(text, &end);
    return (is_made_of(text, DIGITS "+-.eE") && !*end) || IS_AMONG(text, ".nan", ".NaN", ".NAN") ||
           IS_AMONG(after_sign(text), ".inf", ".Inf", ".INF");
}

static json_t *as_real(const char *text) {
    return is_real(text) && strpbrk(text, DIGITS) ? json_real(strtod(text, NULL)) : NULL;
}

// In the order in which a plain scalar tries them.
static const struct {
    const char *tag;
    json_t *(*read)(const char *text);
} types[] = {
    {YAML_NULL_TAG, as_null},
    {YAML_BOOL_TAG, as_boolean},
    {YAML_INT_TAG, as_integer},
    {YAML_FLOAT_TAG, as_real},
};

bool yaml_refuse_tag(const char *tag, struct error *error) {
    bool standard = text_starts_with(tag, STANDARD_TAG);
    error_set(error, "this value cannot have the tag %s%.100s", standard ? "!!" : "",
              standard ? tag + strlen(STANDARD_TAG) : tag);
    return error_hint(error, "remove the tag, or put text that starts with ! in quotes");
}

json_t *yaml_scalar(const char *text, const char *tag, bool plain, struct error *error) {
    if (tag ? IS_AMONG(tag, "!", YAML_STR_TAG) : !plain)
        return json_string(text);
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        json_t *value = !tag || strcmp(tag, types[i].tag) == 0 ? types[i].read(text) : NULL;
        if (value)
            return value;
    }
    if (tag) {
        yaml_refuse_tag(tag, error);
        return NULL;
    }
    if (is_real(text)) {
        error_set(error, "%.100s is not a finite number", text);
        error_hint(error, "write a number, where 0 turns a limit off, or put text in quotes");
        return NULL;
    }
    return json_string(text);
}

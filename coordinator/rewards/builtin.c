// The rewards that need no code: number, exact, regex and length.
#define PCRE2_CODE_UNIT_WIDTH 8
#include <ctype.h>
#include <math.h>
#include <pcre2.h>
#include <string.h>

#include "coordinator/rewards/scorer.h"

#define DIGITS "(?:\\d{1,3}(?:(?:,|\\{,\\})\\d{3})++(?!\\d)|\\d++)" // 1,234 or LaTeX's 1{,}234
#define DECIMAL "((?:" DIGITS "(?:\\.\\d++)?|(?<![\\w.])\\.\\d++)(?:[eE][-+]?\\d++)?)"

// Groups: a minus sign that is not a subtraction, the number, and its denominator.
static const char number_pattern[] =
    "((?<![\\w)])(?:-|\xe2\x88\x92)\\\\?\\$?)?"
    "(?|\\\\[dt]?frac\\{" DECIMAL "\\}\\{" DECIMAL "\\}|" DECIMAL "(?:/" DECIMAL ")?)";

struct matcher {
    pcre2_code *code;
    pcre2_match_data *data;
    uint32_t groups;
};

struct view {
    const char *start, *end;
};

static struct view view_of(const json_t *string) {
    const char *start = json_string_value(string);
    return (struct view){start, start + json_string_length(string)};
}

static struct view group_of(const struct matcher *matcher, struct view text, size_t group) {
    const PCRE2_SIZE *offsets = pcre2_get_ovector_pointer(matcher->data) + 2 * group;
    if (offsets[0] == PCRE2_UNSET)
        return (struct view){text.start, text.start};
    return (struct view){text.start + offsets[0], text.start + offsets[1]};
}

static int match(const struct matcher *matcher, struct view text, const char *from,
                 uint32_t options) {
    return pcre2_match(matcher->code, (PCRE2_SPTR)text.start, text.end - text.start,
                       from - text.start, options | PCRE2_NO_UTF_CHECK, matcher->data, NULL);
}

// Long doubles hold every integer of 19 digits.
static long double decimal_value(struct view decimal) {
    struct buffer plain = {0};
    for (const char *at = decimal.start; at < decimal.end; at++)
        buffer_append(&plain, at, strchr(",{}", *at) ? 0 : 1);
    long double value = plain.data ? strtold(plain.data, NULL) : 1;
    buffer_free(&plain);
    return value;
}

static long double matched_value(const struct matcher *matcher, struct view text) {
    struct view sign = group_of(matcher, text, 1);
    return (sign.start < sign.end ? -1 : 1) * decimal_value(group_of(matcher, text, 2)) /
           decimal_value(group_of(matcher, text, 3));
}

// NaN if there is none.
static long double last_number(const struct matcher *matcher, struct view text, int *count) {
    long double value = NAN;
    *count = 0;
    for (const char *from = text.start; match(matcher, text, from, 0) > 0; ++*count) {
        value = matched_value(matcher, text);
        from = group_of(matcher, text, 0).end;
    }
    return value;
}

// The number in the box whose contents start `text`; NaN for a formula of several.
static long double boxed_number(const struct matcher *matcher, struct view text) {
    const char *end = text.start;
    for (int depth = 1; end < text.end && (depth += (*end == '{') - (*end == '}')) > 0;)
        end++;
    int count;
    long double value = last_number(matcher, (struct view){text.start, end}, &count);
    return count == 1 ? value : NAN;
}

static bool has_words(struct view text) {
    for (const char *at = text.start; at + 1 < text.end; at++)
        if (isspace((unsigned char)at[0]) && isalpha((unsigned char)at[1]))
            return true;
    return false;
}

// What the last "#### N" or "\boxed{N}" says, or else the last number. An answer such as "2,5" or
// "1 203" has none: it is one value in a notation of its own, of which the end would be wrong.
static long double final_number(const struct matcher *matcher, struct view text, bool is_answer) {
    for (size_t offset = text.end - text.start; offset-- > 0;) {
        const char *at = text.start + offset;
        if (strncmp(at, "\\boxed{", 7) == 0)
            return boxed_number(matcher, (struct view){at + 7, text.end});
        if (strncmp(at, "####", 4) == 0 &&
            match(matcher, text, at + 4 + strspn(at + 4, " \t\n*$"), PCRE2_ANCHORED) > 0)
            return matched_value(matcher, text);
    }
    int count;
    long double value = last_number(matcher, text, &count);
    return is_answer && count > 1 && !has_words(text) ? NAN : value;
}

static struct view trim(struct view text) {
    while (text.start < text.end && isspace((unsigned char)*text.start))
        text.start++;
    while (text.start < text.end && isspace((unsigned char)text.end[-1]))
        text.end--;
    return text;
}

// 1 or 0; NaN if the answer cannot judge.
static double judge(const struct scorer *scorer, struct view said, struct view answer) {
    if (scorer->reward->builtin == BUILTIN_NUMBER) {
        long double right = final_number(scorer->state, answer, true);
        return isnan(right) ? NAN : (double)(final_number(scorer->state, said, false) == right);
    }
    said = trim(said);
    answer = trim(answer);
    if (answer.start == answer.end)
        return NAN;
    return said.end - said.start == answer.end - answer.start &&
           memcmp(said.start, answer.start, said.end - said.start) == 0;
}

// The answer is a string or a number, or a list of those of which any will do.
static bool judge_any(const struct scorer *scorer, struct view said, const json_t *answer,
                      double *value, struct error *error) {
    *value = NAN;
    size_t count = json_is_array(answer) ? json_array_size(answer) : !json_is_null(answer);
    for (size_t i = 0; i < count; i++) {
        const json_t *one = json_is_array(answer) ? json_array_get(answer, i) : answer;
        if (json_is_object(one) || json_is_array(one)) {
            error_set(error, "the row's answer is not a string, a number or a list of them");
            return error_hint(error, "point to it with a dotted path in data.columns.answer");
        }
        char *dump = json_dumps(one, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
        struct view right =
            json_is_string(one) ? view_of(one) : (struct view){dump, dump + strlen(dump)};
        *value = fmax(*value, judge(scorer, said, right));
        free(dump);
    }
    return true;
}

static bool explain(int code, const char *what, struct error *error) {
    char cause[256];
    pcre2_get_error_message(code, (PCRE2_UCHAR *)cause, sizeof cause);
    return error_set(error, "%s: %s", what, cause);
}

// Narrows `said` to the first group of the last match, or to nothing.
static bool search(const struct matcher *matcher, struct view *said, bool *found,
                   struct error *error) {
    struct view text = *said;
    said->end = said->start;
    int result = match(matcher, text, text.start, 0);
    *found = result > 0;
    while (result > 0 && matcher->groups > 0) {
        *said = group_of(matcher, text, 1);
        result = match(matcher, text, group_of(matcher, text, 0).end, PCRE2_NOTEMPTY);
    }
    if (result > 0 || result == PCRE2_ERROR_NOMATCH)
        return true;
    explain(result, "the pattern gave up on the completion", error);
    return error_hint(error, "avoid nested repeats such as (a+)+");
}

static bool builtin_score(struct scorer *scorer, const json_t *samples, double *values,
                          struct error *error) {
    const struct config_reward *reward = scorer->reward;
    const struct matcher *matcher = scorer->state;
    const json_t *sample = json_array_get(samples, 0);
    struct view said = view_of(json_object_get(sample, "completion"));
    if (reward->builtin == BUILTIN_LENGTH) {
        int64_t tokens = json_integer_value(json_object_get(sample, "completion_tokens"));
        *values = (double)(reward->target ? -llabs(tokens - reward->target) : tokens);
        return true;
    }
    if (reward->builtin == BUILTIN_REGEX) {
        bool found;
        if (!search(matcher, &said, &found, error))
            return false;
        *values = found;
        if (matcher->groups == 0)
            return true;
    }
    return judge_any(scorer, said, json_object_get(sample, "answer"), values, error);
}

static bool builtin_open(struct scorer *scorer, struct error *error) {
    enum config_builtin builtin = scorer->reward->builtin;
    bool is_regex = builtin == BUILTIN_REGEX;
    struct matcher *matcher = scorer->state = NEW(struct matcher, 1);
    int code;
    PCRE2_SIZE offset;
    matcher->code = pcre2_compile((PCRE2_SPTR)(is_regex ? scorer->reward->pattern : number_pattern),
                                  PCRE2_ZERO_TERMINATED, is_regex ? PCRE2_UTF | PCRE2_UCP : 0,
                                  &code, &offset, NULL);
    if (!matcher->code) {
        explain(code, "not valid", error);
        error_hint(error, "the syntax is PCRE2's, and JSON needs each backslash doubled");
        return error_context(error, "pattern, byte %zu", offset);
    }
    matcher->data = pcre2_match_data_create_from_pattern(matcher->code, NULL);
    INVARIANT(matcher->data);
    pcre2_pattern_info(matcher->code, PCRE2_INFO_CAPTURECOUNT, &matcher->groups);
    if (is_regex ? matcher->groups > 0 : builtin != BUILTIN_LENGTH)
        scorer->needs = json_pack("[s]", "answer");
    return true;
}

static void builtin_close(struct scorer *scorer) {
    struct matcher *matcher = scorer->state;
    pcre2_match_data_free(matcher->data);
    pcre2_code_free(matcher->code);
    free(matcher);
}

const struct scorer_form builtin_form = {builtin_open, builtin_score, builtin_close};

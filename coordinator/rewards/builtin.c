// The rewards that need no code: number, exact, regex and length.
#define PCRE2_CODE_UNIT_WIDTH 8
#include <float.h>
#include <pcre2.h>
#include <stdio.h>

#include "coordinator/rewards/final_number.h"
#include "coordinator/rewards/scorer.h"

struct matcher {
    pcre2_code *code;
    pcre2_match_data *data;
    uint32_t groups;
};

static struct view view_of_string(const json_t *string) {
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

// pandas writes 42 as 42.0 when its column has a gap.
static struct view without_point_zero(struct view answer) {
    struct view rest = answer;
    view_take(&rest, "-");
    if (view_bytes(view_skip(&rest, VIEW_DIGITS)) > 0 && view_equal(rest, view_of(".0")))
        answer.end = rest.start;
    return answer;
}

// 1 or 0; NaN if nothing could equal the answer.
static double compare_text(enum config_builtin builtin, struct view said, struct view answer) {
    if (builtin == BUILTIN_NUMBER) {
        struct numeral right = final_number_of_answer(answer);
        return isnan(right.value) ? NAN
                                  : (double)numeral_equal(final_number_of_completion(said), right);
    }
    said = view_trim(said);
    answer = view_trim(answer);
    if (view_bytes(answer) == 0)
        return NAN;
    return view_equal(said, answer) || view_equal(said, without_point_zero(answer));
}

// A real stands for the decimal that it was rounded from. The float32 of 0.1 arrives as
// 0.10000000149011612, which is known by being a float32 exactly.
static double compare_real(enum config_builtin builtin, struct view said, double answer) {
    char text[DBL_MAX_10_EXP + 8];
    if (answer == floor(answer)) {
        snprintf(text, sizeof text, "%.1f", answer);
        return compare_text(builtin, said,
                            builtin == BUILTIN_NUMBER ? without_point_zero(view_of(text))
                                                      : view_of(text));
    }
    snprintf(text, sizeof text, "%.*g", FLT_DIG, answer);
    if ((double)strtof(text, NULL) == answer && compare_text(builtin, said, view_of(text)) == 1)
        return 1;
    snprintf(text, sizeof text, "%.*g", DBL_DIG, answer);
    return compare_text(builtin, said, view_of(text));
}

static double compare_item(enum config_builtin builtin, struct view said, const json_t *answer) {
    if (json_is_string(answer))
        return compare_text(builtin, said, view_of_string(answer));
    if (json_is_real(answer))
        return compare_real(builtin, said, json_real_value(answer));
    if (json_is_null(answer))
        return NAN;
    char *text = json_dumps(answer, JSON_ENCODE_ANY);
    double value = compare_text(builtin, said, view_of(text));
    free(text);
    return value;
}

// The answer is a string or a number, or a list of those of which any will do.
static bool compare(enum config_builtin builtin, struct view said, const json_t *answer,
                    double *value, struct error *error) {
    *value = NAN;
    size_t count = json_is_array(answer) ? json_array_size(answer) : 1;
    for (size_t i = 0; i < count; i++) {
        const json_t *item = json_is_array(answer) ? json_array_get(answer, i) : answer;
        if (json_is_object(item) || json_is_array(item)) {
            error_set(error, "the row's answer is not a string, a number or a list of them");
            return error_hint(error, "point to it with a dotted path in data.columns.answer");
        }
        *value = fmax(*value, compare_item(builtin, said, item));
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

static bool builtin_score(struct scorer *scorer, struct call *call, struct error *error) {
    const struct config_reward *reward = scorer->reward;
    const struct matcher *matcher = scorer->state;
    const json_t *sample = json_array_get(call->samples, 0);
    // What a tool has printed is no answer of the model's.
    const json_t *last_turn = json_object_get(sample, "last_turn");
    struct view said =
        view_of_string(last_turn ? last_turn : json_object_get(sample, "completion"));
    if (reward->builtin == BUILTIN_LENGTH) {
        int64_t tokens = json_integer_value(json_object_get(sample, "completion_tokens"));
        *call->values = (double)(reward->target ? -llabs(tokens - reward->target) : tokens);
        return true;
    }
    if (reward->builtin == BUILTIN_REGEX) {
        bool found;
        if (!search(matcher, &said, &found, error))
            return false;
        *call->values = found;
        if (matcher->groups == 0)
            return true;
    }
    return compare(reward->builtin, said, json_object_get(sample, "answer"), call->values, error);
}

static bool compile(struct matcher *matcher, const char *pattern, struct error *error) {
    int code;
    PCRE2_SIZE offset;
    matcher->code = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_UTF | PCRE2_UCP,
                                  &code, &offset, NULL);
    if (!matcher->code) {
        explain(code, "not valid", error);
        error_hint(error, "the syntax is PCRE2's, and JSON needs each backslash doubled");
        return error_context(error, "pattern, byte %zu", offset);
    }
    matcher->data = pcre2_match_data_create_from_pattern(matcher->code, NULL);
    INVARIANT(matcher->data);
    pcre2_pattern_info(matcher->code, PCRE2_INFO_CAPTURECOUNT, &matcher->groups);
    return true;
}

static bool builtin_open(struct scorer *scorer, struct error *error) {
    enum config_builtin builtin = scorer->reward->builtin;
    struct matcher *matcher = scorer->state = NEW(struct matcher, 1);
    if (builtin == BUILTIN_REGEX && !compile(matcher, scorer->reward->pattern, error))
        return false;
    if (builtin == BUILTIN_REGEX ? matcher->groups > 0 : builtin != BUILTIN_LENGTH)
        scorer->needs = json_pack("[s]", "answer");
    return true;
}

static void builtin_close(struct scorer *scorer) {
    struct matcher *matcher = scorer->state;
    pcre2_match_data_free(matcher->data);
    pcre2_code_free(matcher->code);
    free(matcher);
}

const struct scorer_form builtin_form = {builtin_open, builtin_score, builtin_close,
                                         .open_files = 0};

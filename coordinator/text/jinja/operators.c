// Arithmetic and comparison, as Python does them.
#include "coordinator/text/jinja/operators.h"

#include <math.h>
#include <string.h>

#include "coordinator/text/jinja/format.h"

const struct operator_syntax operators[OPERATION_COUNT] = {
    [OPERATION_EQUAL] = {"==", PRECEDENCE_COMPARISON},
    [OPERATION_UNEQUAL] = {"!=", PRECEDENCE_COMPARISON},
    [OPERATION_LESS] = {"<", PRECEDENCE_COMPARISON},
    [OPERATION_AT_MOST] = {"<=", PRECEDENCE_COMPARISON},
    [OPERATION_GREATER] = {">", PRECEDENCE_COMPARISON},
    [OPERATION_AT_LEAST] = {">=", PRECEDENCE_COMPARISON},
    [OPERATION_IN] = {"in", PRECEDENCE_COMPARISON},
    [OPERATION_ADD] = {"+", PRECEDENCE_SUM},
    [OPERATION_SUBTRACT] = {"-", PRECEDENCE_SUM},
    [OPERATION_JOIN] = {"~", PRECEDENCE_JOIN},
    [OPERATION_MULTIPLY] = {"*", PRECEDENCE_PRODUCT},
    [OPERATION_DIVIDE] = {"/", PRECEDENCE_PRODUCT},
    [OPERATION_FLOOR_DIVIDE] = {"//", PRECEDENCE_PRODUCT},
    [OPERATION_REMAINDER] = {"%", PRECEDENCE_PRODUCT},
    [OPERATION_POWER] = {"**", PRECEDENCE_POWER},
    [OPERATION_NEGATE] = {"-", PRECEDENCE_SIGN},
    [OPERATION_AFFIRM] = {"+", PRECEDENCE_SIGN},
};

static bool both(const json_t *left, const json_t *right, enum kind kinds) {
    return (value_kind(left) & kinds) && (value_kind(right) & kinds);
}

static bool equal(struct rendering *rendering, json_t *left, json_t *right, int depth) {
    if (depth > JINJA_MAX_NESTING)
        rendering_fail(rendering, "a value nests more than %d deep", JINJA_MAX_NESTING);
    if (!right || !rendering_spend(rendering, 0))
        return false;
    if (both(left, right, KIND_NUMBER))
        return value_order(rendering, left, right) == 0;
    if (both(left, right, KIND_STRING))
        return json_string_length(left) == json_string_length(right) &&
               value_order(rendering, left, right) == 0;
    if (both(left, right, KIND_LIST) && json_array_size(left) == json_array_size(right)) {
        for (size_t index = 0; index < json_array_size(left); index++)
            if (!equal(rendering, json_array_get(left, index), json_array_get(right, index),
                       depth + 1))
                return false;
        return true;
    }
    if (both(left, right, KIND_MAPPING) && json_object_size(left) == json_object_size(right)) {
        const char *key;
        json_t *item;
        json_object_foreach(left, key, item) {
            if (!equal(rendering, item, json_object_get(right, key), depth + 1))
                return false;
        }
        return true;
    }
    return left == right;
}

bool value_equal(struct rendering *rendering, json_t *left, json_t *right) {
    return equal(rendering, left, right, 0);
}

#define SIGN_OF_DIFFERENCE(a, b) (((a) > (b)) - ((a) < (b)))

static int order(struct rendering *rendering, json_t *left, json_t *right, int depth) {
    if (both(left, right, KIND_WHOLE))
        return SIGN_OF_DIFFERENCE(value_integer(rendering, left), value_integer(rendering, right));
    if (both(left, right, KIND_NUMBER))
        return SIGN_OF_DIFFERENCE(value_number(rendering, left), value_number(rendering, right));
    if (both(left, right, KIND_STRING)) {
        struct text a = value_text(rendering, left), b = value_text(rendering, right);
        int sign = memcmp(a.data, b.data, a.bytes < b.bytes ? a.bytes : b.bytes);
        return sign ? sign : SIGN_OF_DIFFERENCE(a.bytes, b.bytes);
    }
    if (!both(left, right, KIND_LIST)) {
        bool left_has_order = value_kind(left) & (KIND_NUMBER | KIND_STRING | KIND_LIST);
        value_refuse(rendering, "compare the order of", left_has_order ? right : left);
        return 0;
    }
    for (size_t index = 0; index < json_array_size(left) && index < json_array_size(right);
         index++) {
        json_t *a = json_array_get(left, index), *b = json_array_get(right, index);
        if (!equal(rendering, a, b, depth + 1))
            return rendering->failed ? 0 : order(rendering, a, b, depth + 1);
    }
    return SIGN_OF_DIFFERENCE(json_array_size(left), json_array_size(right));
}

int value_order(struct rendering *rendering, json_t *left, json_t *right) {
    return order(rendering, left, right, 0);
}

static bool contains(struct rendering *rendering, json_t *container, json_t *item) {
    if (json_is_string(container)) {
        struct text whole = value_text(rendering, container), part = value_text(rendering, item);
        return memmem(whole.data, whole.bytes, part.data, part.bytes);
    }
    json_t *items = value_items(rendering, container);
    for (size_t index = 0; index < json_array_size(items); index++)
        if (value_equal(rendering, json_array_get(items, index), item))
            return true;
    return false;
}

// A string or a list, `count` times over, and then `last` if there is one.
static json_t *repeat(struct rendering *rendering, json_t *value, json_int_t count, json_t *last) {
    json_t *list = json_is_array(value) ? value_new_list(rendering) : NULL;
    struct buffer text = {0};
    for (json_int_t round = 0;
         (round < count || (last && round == count)) && rendering_spend(rendering, 0); round++) {
        json_t *part = round < count ? value : last;
        if (!list)
            format_plain(rendering, &text, part);
        for (size_t index = 0; list && index < json_array_size(part); index++)
            value_append(rendering, list, json_array_get(part, index));
    }
    return list ? list : value_from_buffer(rendering, &text);
}

static json_t *calculate_whole(struct rendering *rendering, enum operation operation, json_int_t a,
                               json_int_t b) {
    json_int_t result = a;
    bool overflow = false;
    if (operation == OPERATION_ADD) {
        overflow = __builtin_add_overflow(a, b, &result);
    } else if (operation == OPERATION_SUBTRACT) {
        overflow = __builtin_sub_overflow(a, b, &result);
    } else if (operation == OPERATION_MULTIPLY) {
        overflow = __builtin_mul_overflow(a, b, &result);
    } else if (operation == OPERATION_NEGATE || (operation == OPERATION_FLOOR_DIVIDE && b == -1)) {
        overflow = __builtin_sub_overflow(0, a, &result);
    } else if (operation == OPERATION_POWER) {
        for (result = 1; b > 0 && !overflow && rendering_spend(rendering, 0); b--)
            overflow = __builtin_mul_overflow(result, a, &result);
    } else if (operation != OPERATION_AFFIRM) {
        json_int_t remainder = b == -1 ? 0 : a % b;
        bool rounded_up = remainder != 0 && (remainder < 0) != (b < 0);
        result = operation == OPERATION_REMAINDER ? remainder + (rounded_up ? b : 0)
                                                  : a / b - rounded_up;
    }
    if (overflow)
        return rendering_fail(rendering, "an integer of more than 64 bits is not supported");
    return value_from_integer(rendering, result);
}

static double calculate_float(enum operation operation, double a, double b) {
    double remainder = fmod(a, b);
    remainder = remainder == 0               ? copysign(0, b)
                : (remainder < 0) != (b < 0) ? remainder + b
                                             : remainder;
    const double results[OPERATION_COUNT] = {
        [OPERATION_ADD] = a + b,
        [OPERATION_SUBTRACT] = a - b,
        [OPERATION_MULTIPLY] = a * b,
        [OPERATION_DIVIDE] = a / b,
        [OPERATION_FLOOR_DIVIDE] = round((a - remainder) / b),
        [OPERATION_REMAINDER] = remainder,
        [OPERATION_POWER] = pow(a, b),
        [OPERATION_NEGATE] = -a,
        [OPERATION_AFFIRM] = a,
    };
    return results[operation];
}

static json_t *calculate(struct rendering *rendering, enum operation operation, json_t *left,
                         json_t *right) {
    if (operation == OPERATION_ADD &&
        (both(left, right, KIND_STRING) || both(left, right, KIND_LIST)))
        return repeat(rendering, left, 1, right);
    if (operation == OPERATION_ADD && json_is_string(left) != json_is_string(right))
        return value_refuse(rendering, "add a string and", json_is_string(left) ? right : left);
    if (operation == OPERATION_MULTIPLY && (value_kind(left) & (KIND_STRING | KIND_LIST)))
        return repeat(rendering, left, value_integer(rendering, right), NULL);
    if (operation == OPERATION_MULTIPLY && (value_kind(right) & (KIND_STRING | KIND_LIST)))
        return repeat(rendering, right, value_integer(rendering, left), NULL);
    if (operation == OPERATION_REMAINDER && json_is_string(left))
        return rendering_fail(rendering, "formatting a string with %% is not supported");
    double a = value_number(rendering, left), b = value_number(rendering, right);
    if (b == 0 && operation >= OPERATION_DIVIDE && operation <= OPERATION_REMAINDER)
        return rendering_fail(rendering, "cannot divide by zero");
    if (!both(left, right, KIND_WHOLE) || operation == OPERATION_DIVIDE ||
        (operation == OPERATION_POWER && b < 0))
        return value_from_float(rendering, calculate_float(operation, a, b));
    return calculate_whole(rendering, operation, value_integer(rendering, left),
                           value_integer(rendering, right));
}

json_t *value_operate(struct rendering *rendering, enum operation operation, json_t *left,
                      json_t *right) {
    switch (operation) {
    case OPERATION_EQUAL:
        return json_boolean(value_equal(rendering, left, right));
    case OPERATION_UNEQUAL:
        return json_boolean(!value_equal(rendering, left, right));
    case OPERATION_LESS:
        return json_boolean(value_order(rendering, left, right) < 0);
    case OPERATION_AT_MOST:
        return json_boolean(value_order(rendering, left, right) <= 0);
    case OPERATION_GREATER:
        return json_boolean(value_order(rendering, left, right) > 0);
    case OPERATION_AT_LEAST:
        return json_boolean(value_order(rendering, left, right) >= 0);
    case OPERATION_IN:
        return json_boolean(contains(rendering, right, left));
    case OPERATION_JOIN:
        return repeat(rendering, format_string(rendering, left), 1, right);
    default:
        return calculate(rendering, operation, left, right);
    }
}

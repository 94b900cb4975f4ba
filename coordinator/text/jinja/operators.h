// Arithmetic and comparison, as Python does them.
#pragma once

#include "coordinator/text/jinja/value.h"

enum operation {
    OPERATION_EQUAL,
    OPERATION_UNEQUAL,
    OPERATION_LESS,
    OPERATION_AT_MOST,
    OPERATION_GREATER,
    OPERATION_AT_LEAST,
    OPERATION_IN,
    OPERATION_ADD,
    OPERATION_SUBTRACT,
    OPERATION_JOIN,
    OPERATION_MULTIPLY,
    OPERATION_DIVIDE,
    OPERATION_FLOOR_DIVIDE,
    OPERATION_REMAINDER,
    OPERATION_POWER,
    OPERATION_NEGATE,
    OPERATION_AFFIRM,
    OPERATION_COUNT,
};

// From the loosest.
enum precedence {
    PRECEDENCE_COMPARISON,
    PRECEDENCE_SUM,
    PRECEDENCE_JOIN,
    PRECEDENCE_PRODUCT,
    PRECEDENCE_POWER,
    PRECEDENCE_SIGN,
};

extern const struct operator_syntax {
    const char *symbol;
    enum precedence precedence;
} operators[OPERATION_COUNT];

// A sign ignores `right`, which must still be a number.
json_t *value_operate(struct rendering *rendering, enum operation operation, json_t *left,
                      json_t *right);
bool value_equal(struct rendering *rendering, json_t *left, json_t *right);
int value_order(struct rendering *rendering, json_t *left, json_t *right); // as strcmp

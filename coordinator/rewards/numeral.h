// Reads one number as people and models spell it. A text is a number from end to end, or it is
// none: nothing is ever picked out of a formula.
#pragma once

#include <math.h>
#include <stdint.h>

#include "coordinator/rewards/view.h"

struct numeral {
    long double value;    // before any percent sign; NaN for no number
    uint64_t long_digits; // a hash of the digits if `value` cannot hold them all, else 0
    bool integer;         // spelt with no point, fraction or exponent
    bool percent;
};

#define NO_NUMERAL ((struct numeral){.value = NAN})

// LaTeX, without its delimiters: 10,\!000 or -\dfrac12 or x = 5 \text{ cm}^2.
struct numeral numeral_from_latex(struct view latex);

// A word of prose, with its punctuation: **$1,234.50**. or 3/4, or 25%.
struct numeral numeral_from_word(struct view word);

// Exact, except that 25% equals 25 as well as 0.25. No number equals nothing.
bool numeral_equal(struct numeral one, struct numeral other);

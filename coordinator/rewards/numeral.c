// The grammar of numbers. Each take_ function moves past what it reads; after a failure the cursor
// may be anywhere.
#include "coordinator/rewards/numeral.h"

#include <float.h>

#include "common/base/memory.h"

#define LIST(...) ((const char *const[]){__VA_ARGS__, NULL})

static const char *const *const minus_signs = LIST("-", "\u2212");
static const char *const *const currencies = LIST("$", "\u20ac", "\u00a3", "\u00a5", "\u20b9");
static const char *const *const fractions = LIST("\\frac", "\\dfrac", "\\tfrac", "\\cfrac");
static const char *const *const fonts =
    LIST("\\text{", "\\textbf{", "\\textrm{", "\\mathrm{", "\\mathbf{", "\\mbox{");
// Those that stand outside \text. One letter could be a variable.
static const char *const *const units =
    LIST("cm", "mm", "km", "kg", "mph", "ft", "lbs", "lb", "degrees", "cents", "miles", "inches",
         "feet", "meters", "units", "seconds", "minutes", "hours", "days", "years", "th", "st");

// What may stand between thousands.
static const char *const *const no_separators = LIST(NULL);
static const char *const *const prose_separators = LIST(",");
static const char *const *const latex_separators = LIST(",\\!", "{,}", ",");

static bool append_digits(struct view *text, struct buffer *plain) {
    struct view digits = view_skip(text, VIEW_DIGITS);
    buffer_append(plain, digits.start, view_bytes(digits));
    return view_bytes(digits) > 0;
}

// Whether `mark` comes next and a digit after it, in which case the cursor moves to the digit.
static bool take_before_digit(struct view *text, const char *const *marks) {
    struct view rest = *text;
    if (!view_take_any(&rest, marks) || !isdigit(view_peek(rest)))
        return false;
    *text = rest;
    return true;
}

// A separator counts only between groups of three, which tells 1,234 from 1,2 and from 0,125.
static bool append_integer(struct view *text, const char *const *separators, struct buffer *plain) {
    append_digits(text, plain);
    bool may_group = plain->bytes > 0 && plain->bytes <= 3 && plain->data[0] != '0';
    while (may_group && take_before_digit(text, separators)) {
        size_t before = plain->bytes;
        append_digits(text, plain);
        if (plain->bytes - before != 3)
            return false;
    }
    return true;
}

// e-3 or \times 10^{-3}, if one comes next.
static void append_exponent(struct view *text, struct buffer *plain) {
    struct view rest = *text;
    bool braced = false;
    if (!view_take_any(&rest, LIST("e", "E"))) {
        view_skip(&rest, " ");
        bool times = view_take_any(&rest, LIST("\\times", "\\cdot"));
        view_skip(&rest, " ");
        if (!times || !view_take(&rest, "10^"))
            return;
        braced = view_take(&rest, "{");
    }
    const char *start = rest.start;
    bool bare_power = !braced && start[-1] == '^'; // takes one character
    if (!bare_power)
        view_take_any(&rest, LIST("-", "+"));
    size_t digits = view_bytes(view_skip(&rest, VIEW_DIGITS));
    int bytes = (int)(rest.start - start);
    if (digits == 0 || digits > (bare_power ? 1 : 3) || (braced && !view_take(&rest, "}")))
        return;
    buffer_printf(plain, "e%.*s", bytes, start);
    *text = rest;
}

static uint64_t hash_long_digits(const char *plain) {
    uint64_t hash = 0, significant_hash = 0;
    int count = 0, significant = 0; // the second leaves out trailing zeros
    for (const char *at = plain + strspn(plain, "0."); *at && *at != 'e'; at++) {
        if (*at == '.')
            continue;
        hash = hash * 1000003 + (uint64_t)*at;
        count++;
        if (*at != '0') {
            significant_hash = hash;
            significant = count;
        }
    }
    return significant > LDBL_DIG ? significant_hash : 0;
}

static bool take_decimal(struct view *text, const char *const *separators, struct numeral *number) {
    struct buffer plain = {0};
    bool ok = append_integer(text, separators, &plain);
    if (take_before_digit(text, LIST("."))) {
        buffer_push(&plain, '.');
        append_digits(text, &plain);
    }
    ok = ok && plain.bytes > 0;
    if (ok) {
        append_exponent(text, &plain);
        *number = (struct numeral){strtold(plain.data, NULL), hash_long_digits(plain.data),
                                   .integer = !strpbrk(plain.data, ".e")};
    }
    buffer_free(&plain);
    return ok;
}

static struct numeral quotient(struct numeral top, struct numeral bottom) {
    return (struct numeral){.value = top.value / bottom.value,
                            .long_digits = top.long_digits - 3 * bottom.long_digits};
}

// A decimal, or two with a slash between them.
static bool take_ratio(struct view *text, const char *const *separators, struct numeral *number) {
    const char *start = text->start;
    if (!take_decimal(text, separators, number))
        return false;
    bool grouped = view_find((struct view){start, text->start}, ",");
    if (!view_take(text, "/"))
        return true;
    struct numeral bottom;
    if (grouped || !take_decimal(text, no_separators, &bottom))
        return false;
    *number = quotient(*number, bottom);
    return true;
}

// An argument of \frac: one digit, or a decimal in braces.
static bool take_argument(struct view *text, struct numeral *number) {
    view_skip(text, " ");
    if (isdigit(view_peek(*text))) {
        *number = (struct numeral){.value = *text->start++ - '0', .integer = true};
        return true;
    }
    if (!view_take(text, "{"))
        return false;
    bool negative = view_take(text, "-");
    if (!take_decimal(text, no_separators, number))
        return false;
    if (negative)
        number->value = -number->value;
    return view_take(text, "}");
}

// What follows \frac. After an integer `whole` it makes a mixed number.
static bool take_fraction(struct view *text, const struct numeral *whole, struct numeral *number) {
    struct numeral top, bottom;
    if (!take_argument(text, &top) || !take_argument(text, &bottom))
        return false;
    if (whole) {
        if (!whole->integer || whole->long_digits || !top.integer || !bottom.integer ||
            top.value <= 0 || top.value >= bottom.value)
            return false;
        top.value += whole->value * bottom.value;
    }
    *number = quotient(top, bottom);
    return true;
}

static bool take_latex_magnitude(struct view *text, struct numeral *number) {
    if (view_take_any(text, fractions))
        return take_fraction(text, NULL, number);
    if (!take_ratio(text, latex_separators, number))
        return false;
    view_skip(text, " ");
    struct numeral whole = *number;
    return !view_take_any(text, fractions) || take_fraction(text, &whole, number);
}

static void skip_latex_spaces(struct view *text) {
    do
        view_skip(text, VIEW_SPACES);
    while (view_take_any(text, LIST("\\,", "\\;", "\\!", "\\ ", "\\displaystyle")));
}

// The rest of \text{ square feet}. Words that join one number to another are no unit.
static bool take_unit_words(struct view *text) {
    while (!view_take(text, "}")) {
        view_skip(text, " ./");
        struct view word = view_skip(text, VIEW_LETTERS);
        view_skip(text, " ./");
        if (view_bytes(word) == 0 || view_equal(word, view_of("or")) ||
            view_equal(word, view_of("and")))
            return false;
    }
    view_take_any(text, LIST("^2", "^3"));
    return true;
}

static bool take_latex_suffix(struct view *text, struct numeral *number) {
    skip_latex_spaces(text);
    if (view_take_any(text, fonts))
        return take_unit_words(text);
    number->percent = view_take_any(text, LIST("\\%", "%"));
    if (!number->percent && !view_take_any(text, LIST("^\\circ", "^{\\circ}")))
        view_take_any(text, units);
    return true;
}

// Moves past "x =", if that comes next.
static void skip_variable(struct view *text) {
    struct view rest = *text;
    size_t letters = view_bytes(view_skip(&rest, VIEW_LETTERS));
    view_skip(&rest, " ");
    if (letters == 1 && view_take(&rest, "="))
        *text = rest;
}

// `rest` is what was not read.
static struct numeral finish(struct numeral number, bool negative, struct view rest) {
    if (view_bytes(rest) > 0 || !isfinite(number.value))
        return NO_NUMERAL;
    if (negative)
        number.value = -number.value;
    return number;
}

struct numeral numeral_from_latex(struct view latex) {
    struct view text = view_trim(latex);
    skip_variable(&text);
    skip_latex_spaces(&text);
    bool in_font = view_take_any(&text, fonts);
    bool negative = view_take_any(&text, minus_signs);
    if (!negative)
        view_take(&text, "+");
    view_skip(&text, " ");
    view_take_any(&text, LIST("\\$", "$"));
    skip_latex_spaces(&text);
    struct numeral number;
    bool ok = in_font ? take_decimal(&text, no_separators, &number) && view_take(&text, "}")
                      : take_latex_magnitude(&text, &number) && take_latex_suffix(&text, &number);
    return ok ? finish(number, negative, text) : NO_NUMERAL;
}

// 3/4 or \frac{3}{4}. math-verify reads neither in bold or as money.
static struct numeral fraction_from_word(struct view word) {
    bool negative = view_take(&word, "-");
    struct numeral number;
    bool ok =
        view_take(&word, "\\frac")
            ? view_peek(word) == '{' && view_find(word, "}{") && take_fraction(&word, NULL, &number)
            : isdigit(view_peek(word)) && take_ratio(&word, no_separators, &number);
    // It also takes a full stop for a decimal point, and then only binary fractions are exact.
    if (!ok || (isdigit((unsigned char)word.start[-1]) && view_peek(word) == '.' &&
                fmodl(number.value * 64, 1) != 0))
        return NO_NUMERAL;
    view_skip(&word, ".,");
    return finish(number, negative, word);
}

struct numeral numeral_from_word(struct view word) {
    const char *slash = view_find(word, "/");
    bool is_rate = slash && isalpha(view_peek((struct view){slash + 1, word.end})); // $2/hour
    if ((slash && !is_rate) || view_find(word, "\\frac"))
        return fraction_from_word(word);
    view_take(&word, "**");
    bool negative = view_take(&word, "-");
    view_take_any(&word, currencies);
    negative = negative || view_take(&word, "-");
    struct numeral number;
    if ((negative && view_peek(word) == '.') || !take_decimal(&word, prose_separators, &number))
        return NO_NUMERAL;
    number.percent = view_take(&word, "%");
    if (!view_take_any(&word, LIST("\u00b0C", "\u00b0F", "\u00b0", "nd", "rd")))
        view_take_any(&word, units);
    if (view_take(&word, "/") && view_bytes(view_skip(&word, VIEW_LETTERS)) < 3)
        return NO_NUMERAL; // 2/x, or 2/pi
    view_skip(&word, ".,:;!?)*\"'");
    return finish(number, negative, word);
}

bool numeral_equal(struct numeral one, struct numeral other) {
    if (one.long_digits != other.long_digits)
        return false;
    if (one.percent == other.percent || (one.integer && other.integer))
        return one.value == other.value;
    return one.percent ? one.value / 100 == other.value : one.value == other.value / 100;
}

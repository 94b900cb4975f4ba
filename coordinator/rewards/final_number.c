// Splits a text into its numbers and formulas, and chooses the one that is its answer. The order of
// precedence is math-verify's, with GSM8K's "####" added.
#include "coordinator/rewards/final_number.h"

#include <strings.h>

#include "common/base/memory.h"

// How near, in bytes, two things must be to belong together.
enum { ANSWER_REACH = 52, EQUATION_REACH = 104, NEIGHBOUR_BOX_REACH = 80 };

// No search for the end of a formula or a line goes further, which keeps the time linear in a text
// that repeats an opening for ever.
enum { SEARCH_BYTES = 1024 };

// A word that has a digit, or a formula: LaTeX in delimiters, or a bare \frac.
struct term {
    struct view text;
    struct numeral number; // none if it is not just a number
    bool is_formula, follows_equals;
};

struct terms {
    struct term *items;
    size_t count, capacity;
};

static const struct {
    const char *open, *close;
    bool one_line;
} delimiters[] = {
    {"$$", "$$", false}, {"\\[", "\\]", false}, {"\\(", "\\)", true}, {"$", "$", true}};

// The last `part` in the text, in any letter case; NULL if there is none.
static const char *find_last(struct view text, const char *part) {
    size_t bytes = strlen(part);
    for (size_t rest = view_bytes(text); rest >= bytes; rest--)
        if (strncasecmp(text.start + rest - bytes, part, bytes) == 0)
            return text.start + rest - bytes;
    return NULL;
}

static struct view searched_part(struct view text) {
    return view_bytes(text) > SEARCH_BYTES ? (struct view){text.start, text.start + SEARCH_BYTES}
                                           : text;
}

static struct view first_line(struct view text) {
    text = searched_part(text);
    const char *end = view_find(text, "\n");
    return (struct view){text.start, end ? end : text.end};
}

static struct numeral agreed(struct numeral one, struct numeral other) {
    return numeral_equal(one, other) && one.percent == other.percent ? one : NO_NUMERAL;
}

// Moves past a formula, if one starts here. As in Markdown, a dollar sign before a digit closes
// none: it is money.
static bool take_formula(struct view *text, struct view *latex) {
    for (size_t i = 0; i < COUNT_OF(delimiters); i++) {
        struct view rest = *text;
        if (!view_take(&rest, delimiters[i].open))
            continue;
        const char *start = rest.start;
        rest = delimiters[i].one_line ? first_line(rest) : searched_part(rest);
        if (!view_find(rest, delimiters[i].close))
            continue;
        while (view_bytes(rest) > 0) {
            *latex = (struct view){start, rest.start};
            if (view_take(&rest, delimiters[i].close)) {
                if (isdigit(view_peek(rest)) && strcmp(delimiters[i].close, "$") == 0)
                    return false;
                text->start = rest.start;
                return true;
            }
            if (!view_take(&rest, "\\$"))
                rest.start++;
        }
    }
    return false;
}

// Of an equation, the right side; but a list or an inequality has no one number.
static struct numeral formula_number(struct view latex) {
    static const char *const others[] = {",", ";", "<", ">", "!", "\\le", "\\ge", "\\ne", "\\quad"};
    // To math-verify, a unit that does not end the formula is a factor.
    if (view_trim(latex).end != latex.end &&
        (view_find(latex, "\\text") || view_find(latex, "\\m")))
        return NO_NUMERAL;
    const char *equals = find_last(latex, "=");
    if (!equals)
        return numeral_from_latex(latex);
    for (size_t i = 0; i < COUNT_OF(others); i++)
        if (view_find((struct view){latex.start, equals}, others[i]))
            return NO_NUMERAL;
    return numeral_from_latex((struct view){equals + 1, latex.end});
}

// Moves past a tag such as </answer>, if one starts here.
static bool take_tag(struct view *text) {
    struct view rest = *text;
    if (!view_take(&rest, "<"))
        return false;
    view_take(&rest, "/");
    if (view_bytes(view_skip(&rest, VIEW_LETTERS "_")) == 0 || !view_take(&rest, ">"))
        return false;
    *text = rest;
    return true;
}

// A word ends at a space, an equals sign, a tag or the start of a formula.
static struct view take_word(struct view *text) {
    struct view word = {text->start, text->start}, latex;
    do {
        if (!view_take(text, "\\$"))
            text->start++;
        word.end = text->start;
    } while (view_bytes(*text) > 0 && !isspace(view_peek(*text)) && view_peek(*text) != '=' &&
             !take_tag(&(struct view){text->start, text->end}) &&
             !take_formula(&(struct view){text->start, text->end}, &latex));
    return word;
}

static bool has_digit(struct view text) {
    while (text.start < text.end && !isdigit(view_peek(text)))
        text.start++;
    return text.start < text.end;
}

static bool says_percent(struct view rest) {
    view_skip(&rest, VIEW_SPACES);
    return view_take_any(&rest, (const char *const[]){"%", "\\%", "percent", "Percent", NULL});
}

// Whether two neighbours are parts of one thing: 3 + 4, 1 203, or the list $3$ and $4$.
static bool are_joined(const struct term *left, const struct term *right) {
    static const char *const operators[] = {"+", "-", "*",      "/",      "^",       "x",
                                            "(", ")", "\u00d7", "\u00f7", "\\times", NULL};
    static const char *const conjunctions[] = {", and", ", or", ",", "and", "or", NULL};
    struct view gap = {left->text.end, right->text.start};
    bool is_list = left->is_formula && right->is_formula;
    if (view_equal(gap, view_of(" ")) &&
        (isdigit((unsigned char)gap.start[-1]) || left->is_formula))
        return true;
    gap = view_trim(gap);
    if (view_bytes(gap) == 0)
        return !left->is_formula && !right->is_formula &&
               (strchr("*)", left->text.end[-1]) || strchr("-*(", right->text.start[0]));
    while (view_take_any(&gap, is_list ? conjunctions : operators))
        view_skip(&gap, VIEW_SPACES);
    return view_bytes(gap) == 0;
}

static struct terms terms_of(struct view text) {
    struct terms terms = {0};
    bool follows_equals = false;
    while (view_skip(&text, VIEW_SPACES "\v\f"), view_bytes(text) > 0) {
        if (view_take(&text, "=") || take_tag(&text)) {
            follows_equals = text.start[-1] == '=' && view_peek(text) == ' ';
            continue;
        }
        struct term term = {.text.start = text.start, .follows_equals = follows_equals};
        struct view latex;
        term.is_formula = take_formula(&text, &latex);
        term.number = term.is_formula ? formula_number(latex) : numeral_from_word(take_word(&text));
        term.text.end = text.start;
        term.is_formula |= view_find(term.text, "\\frac") != NULL;
        term.number.percent |= says_percent(text);
        follows_equals = false;
        if (!term.is_formula && !has_digit(term.text))
            continue;
        if (terms.count > 0 && are_joined(&terms.items[terms.count - 1], &term))
            term.number = terms.items[terms.count - 1].number = NO_NUMERAL;
        ARRAY_PUSH(&terms, term);
    }
    return terms;
}

// The first term that ends after `place`, or the end of them.
static const struct term *term_after(const struct terms *terms, const char *place) {
    size_t low = 0, high = terms->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (terms->items[middle].text.end <= place)
            low = middle + 1;
        else
            high = middle;
    }
    return terms->items + low;
}

// math-verify passes over an announced number in bold, as "**" is a power to it, and takes the
// last.
static struct numeral announced_number(const struct terms *terms, const struct term *term) {
    if (term->is_formula || !view_find(term->text, "**"))
        return term->number;
    return agreed(term->number, terms->items[terms->count - 1].number);
}

// "The final answer to this is X", where `rest` follows "final answer".
static bool read_verdict(const struct terms *terms, struct view rest, struct numeral *number) {
    const struct term *end = terms->items + terms->count;
    for (const struct term *term = term_after(terms, rest.start);
         term < end && term->text.start - rest.start <= EQUATION_REACH; term++) {
        if (term->text.start < rest.start)
            continue;
        struct view before = view_trim((struct view){rest.start, term->text.start});
        if (view_bytes(before) > 0 && before.end[-1] == ':')
            before.end--;
        if (view_bytes(before) >= 2 && memcmp(before.end - 2, "is", 2) == 0) {
            *number = announced_number(terms, term);
            return true;
        }
    }
    return false;
}

// The next number after "answer", or the result of the line's equation. A formula nearby must
// agree with it.
static bool read_statement(const struct terms *terms, struct view rest, struct numeral *number) {
    const struct term *word = NULL, *formula = NULL, *end = terms->items + terms->count;
    for (const struct term *term = term_after(terms, rest.start);
         term < end && term->text.start - rest.start <= EQUATION_REACH; term++) {
        bool is_near = term->text.start - rest.start <= ANSWER_REACH;
        bool on_line = term->text.start <= rest.start ||
                       !view_find((struct view){rest.start, term->text.start - 1}, "\n");
        if (term->is_formula && is_near && !formula)
            formula = term;
        if (!term->is_formula && on_line && (term->follows_equals || (is_near && !word)))
            word = term;
    }
    if (word || formula)
        *number = agreed(announced_number(terms, word ? word : formula),
                         (formula ? formula : word)->number);
    return word || formula;
}

// What announces an answer, in order of precedence. The last use that leads to a term counts.
struct announcement {
    const char *words;
    bool (*read)(const struct terms *terms, struct view rest, struct numeral *number);
};
static const struct announcement announcements[] = {
    {"final answer", read_verdict}, {"answer:", read_statement}, {"answer", read_statement}};

static bool read_announced(const struct announcement *announcement, const struct terms *terms,
                           struct view text, struct numeral *number) {
    struct view head = text;
    while (terms->count > 0 && (head.end = find_last(head, announcement->words)))
        if (announcement->read(
                terms, (struct view){head.end + strlen(announcement->words), text.end}, number))
            return true;
    return false;
}

static struct numeral prose_number(struct view text) {
    struct terms terms = terms_of(text);
    struct numeral number = terms.count ? terms.items[terms.count - 1].number : NO_NUMERAL;
    for (size_t i = 0; i < COUNT_OF(announcements); i++)
        if (read_announced(&announcements[i], &terms, text, &number))
            break;
    ARRAY_FREE(&terms);
    return number;
}

// The contents of the last \boxed{...}. They run to the end of the text if it is never closed.
static bool find_box(struct view text, const char **command, struct view *contents) {
    *command = find_last(text, "\\boxed{");
    if (!*command)
        return false;
    contents->start = contents->end = *command + strlen("\\boxed{");
    for (int depth = 1; contents->end < text.end; contents->end++)
        if ((depth += (*contents->end == '{') - (*contents->end == '}')) == 0)
            break;
    return true;
}

// Different boxes side by side are several answers.
static bool has_rival_box(struct view text, const char *command, struct view contents) {
    struct view earlier;
    text.end = command;
    for (; find_box(text, &command, &earlier); text.end = command) {
        if (text.end - earlier.end > NEIGHBOUR_BOX_REACH)
            return false;
        if (!view_equal(view_trim(earlier), view_trim(contents)))
            return true;
    }
    return false;
}

// GSM8K's last "#### N". "#### 2. Add them" is a heading in Markdown.
static bool read_mark(struct view text, struct numeral *number) {
    for (struct view head = text; (head.end = find_last(head, "####"));) {
        struct view line = first_line(view_trim((struct view){head.end + 4, text.end}));
        if (view_peek(line) == '#')
            continue;
        struct terms terms = terms_of(line);
        const struct term *first = terms.items;
        bool found =
            terms.count > 0 && first->text.start == line.start &&
            (first->text.end == view_trim(line).end || !strchr(".):", first->text.end[-1]));
        if (found)
            *number = terms.count == 1 ? first->number : NO_NUMERAL;
        ARRAY_FREE(&terms);
        if (found)
            return true;
    }
    return false;
}

// What the text says after its box must agree with the box.
static struct numeral boxed_number(struct view text, const char *command, struct view contents) {
    if (contents.end == text.end || has_rival_box(text, command, contents))
        return NO_NUMERAL;
    struct view rest = {contents.end + 1, text.end};
    struct numeral number = numeral_from_latex(contents), later;
    view_skip(&rest, VIEW_SPACES);
    if (view_take_any(&rest, (const char *const[]){"$$", "$", "\\)", "\\]", NULL}))
        number.percent |= says_percent(rest);
    struct terms terms = terms_of(rest);
    if (read_announced(&announcements[0], &terms, rest, &later))
        number = agreed(number, later);
    if (read_mark(rest, &later))
        number = agreed(number, later);
    ARRAY_FREE(&terms);
    return number;
}

struct numeral final_number_of_completion(struct view completion) {
    const char *command;
    struct view contents;
    struct numeral number;
    if (find_box(completion, &command, &contents))
        return boxed_number(completion, command, contents);
    return read_mark(completion, &number) ? number : prose_number(completion);
}

// Whether it has a word of two letters or more beside a space, and no LaTeX outside delimiters.
static bool is_sentence(struct view text) {
    bool has_word = false;
    for (struct view rest = text, latex; view_bytes(rest) > 0;) {
        if (view_bytes(view_skip(&rest, VIEW_SPACES)) > 0 || take_formula(&rest, &latex))
            continue;
        struct view word = take_word(&rest);
        if (view_find(word, "\\"))
            return false;
        has_word |= view_bytes(view_skip(&word, VIEW_LETTERS)) >= 2 && view_find(text, " ");
    }
    return has_word;
}

struct numeral final_number_of_answer(struct view answer) {
    answer = view_trim(answer);
    if (view_find(answer, "\\boxed{") || view_find(answer, "####"))
        return final_number_of_completion(answer);
    struct numeral number = numeral_from_latex(answer);
    if (isnan(number.value))
        number = numeral_from_word(answer);
    struct view rest = answer, latex;
    if (isnan(number.value) && take_formula(&rest, &latex) && view_bytes(rest) == 0)
        number = numeral_from_latex(latex);
    return isnan(number.value) && is_sentence(answer) ? prose_number(answer) : number;
}

// Parses a template by recursive descent, with Jinja's precedence.
//
// The first error moves the parser to the end of the input, where every loop stops; so no function
// here returns a failure, and the half-built tree is thrown away.
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "coordinator/text/jinja/tree.h"
#include "coordinator/text/utf8.h"

struct parser {
    struct jinja_template *template;
    const struct lexeme *at, *end;
    int nesting;
    bool in_loop, failed;
    struct error *error;
};

PRINTF_LIKE(2) static void refuse(struct parser *parser, const char *format, ...) {
    if (!parser->failed) {
        char cause[256];
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(cause, sizeof cause, format, arguments);
        va_end(arguments);
        error_set(parser->error, "line %d: %s", parser->at->line, cause);
    }
    parser->failed = true;
    parser->at = parser->end;
}

static const char *spelling(const struct lexeme *lexeme) {
    return lexeme->kind == LEXEME_NUMBER   ? "a number"
           : lexeme->kind == LEXEME_STRING ? "a string"
                                           : json_string_value(lexeme->value);
}

static void refuse_unexpected(struct parser *parser, const char *expected) {
    refuse(parser, "expected %s, but found %s", expected, spelling(parser->at));
}

static bool is(const struct lexeme *lexeme, const char *text) {
    return (lexeme->kind == LEXEME_WORD || lexeme->kind == LEXEME_SYMBOL) &&
           strcmp(spelling(lexeme), text) == 0;
}

static bool accept(struct parser *parser, const char *text) {
    bool found = is(parser->at, text);
    parser->at += found;
    return found;
}

static bool accept_two(struct parser *parser, const char *first, const char *second) {
    bool found = is(parser->at, first) && is(parser->at + 1, second);
    parser->at += found ? 2 : 0;
    return found;
}

static void expect(struct parser *parser, const char *text) {
    if (!accept(parser, text))
        refuse_unexpected(parser, text);
}

static const char *expect_name(struct parser *parser) {
    if (parser->at->kind == LEXEME_WORD)
        return spelling(parser->at++);
    refuse_unexpected(parser, "a name");
    return "";
}

static void descend(struct parser *parser) {
    if (++parser->nesting > JINJA_MAX_NESTING)
        refuse(parser, "the template nests more than %d deep", JINJA_MAX_NESTING);
}

static struct node *node_new(struct parser *parser, enum node_kind kind) {
    struct node *node = NEW(struct node, 1);
    node->kind = kind;
    node->line = parser->at->line;
    ARRAY_PUSH(&parser->template->nodes, node);
    return node;
}

static struct node *add(struct node *node, struct node *child) {
    ARRAY_PUSH(&node->children, child);
    return node;
}

static struct node *wrap(struct parser *parser, enum node_kind kind, struct node *child) {
    return add(node_new(parser, kind), child);
}

static struct node *constant(struct parser *parser, json_t *value) {
    struct node *node = node_new(parser, NODE_CONSTANT);
    node->constant = value;
    return node;
}

static struct node *parse_name(struct parser *parser, enum node_kind kind) {
    struct node *node = node_new(parser, kind);
    node->name = expect_name(parser);
    return node;
}

static struct node *parse_expression(struct parser *parser);

// For `while (more_items(...))` over a list with commas; consumes the closer.
static bool more_items(struct parser *parser, const char *closer, bool first) {
    if (!first && !accept(parser, ",")) {
        expect(parser, closer);
        return false;
    }
    return !accept(parser, closer) && !parser->failed;
}

// Expressions with commas between them make a list.
static struct node *parse_tuple(struct parser *parser,
                                struct node *(*parse_item)(struct parser *)) {
    struct node *first = parse_item(parser);
    if (!is(parser->at, ","))
        return first;
    struct node *list = wrap(parser, NODE_LIST, first);
    while (accept(parser, ",") && !is(parser->at, ")") && !is(parser->at, "%}") &&
           !is(parser->at, "}}"))
        add(list, parse_item(parser));
    return list;
}

// Neighbouring strings are one.
static struct node *parse_strings(struct parser *parser) {
    json_t *first = parser->at->value;
    struct buffer text = {0};
    for (; parser->at->kind == LEXEME_STRING; parser->at++)
        buffer_append(&text, json_string_value(parser->at->value),
                      json_string_length(parser->at->value));
    json_string_setn_nocheck(first, text.data, text.bytes);
    buffer_free(&text);
    return constant(parser, first);
}

static struct node *parse_primary(struct parser *parser) {
    if (accept(parser, "true") || accept(parser, "True"))
        return constant(parser, json_true());
    if (accept(parser, "false") || accept(parser, "False"))
        return constant(parser, json_false());
    if (accept(parser, "none") || accept(parser, "None"))
        return constant(parser, json_null());
    if (parser->at->kind == LEXEME_WORD)
        return parse_name(parser, NODE_NAME);
    if (parser->at->kind == LEXEME_STRING)
        return parse_strings(parser);
    if (parser->at->kind == LEXEME_NUMBER)
        return constant(parser, parser->at++->value);
    struct node *node = node_new(parser, NODE_LIST);
    if (accept(parser, "(")) {
        node = is(parser->at, ")") ? node : parse_tuple(parser, parse_expression);
        expect(parser, ")");
    } else if (accept(parser, "[")) {
        while (more_items(parser, "]", node->children.count == 0))
            add(node, parse_expression(parser));
    } else if (accept(parser, "{")) {
        node->kind = NODE_MAPPING;
        while (more_items(parser, "}", node->children.count == 0)) {
            add(node, parse_expression(parser));
            expect(parser, ":");
            add(node, parse_expression(parser));
        }
    } else {
        refuse_unexpected(parser, "an expression");
    }
    return node;
}

// After the opening bracket. The node already has its first child.
static struct node *parse_arguments(struct parser *parser, struct node *node) {
    bool named = false;
    while (more_items(parser, ")", node->children.count == 1)) {
        if (node->children.count > JINJA_MAX_ARGUMENTS)
            refuse(parser, "a call has more than %d arguments", JINJA_MAX_ARGUMENTS);
        if (is(parser->at, "*"))
            refuse(parser, "unpacking arguments with * is not supported");
        if (accept(parser, "**")) {
            add(node, wrap(parser, NODE_KEYWORDS, parse_expression(parser)));
            named = true;
        } else if (parser->at->kind == LEXEME_WORD && is(parser->at + 1, "=")) {
            struct node *keyword = parse_name(parser, NODE_KEYWORD);
            expect(parser, "=");
            add(node, add(keyword, parse_expression(parser)));
            named = true;
        } else {
            if (named)
                refuse(parser, "an argument without a name follows one that has a name");
            add(node, parse_expression(parser));
        }
    }
    return node;
}

static struct node *parse_subscript(struct parser *parser, struct node *owner) {
    struct node *node = wrap(parser, NODE_ITEM, owner);
    add(node, is(parser->at, ":") ? NULL : parse_expression(parser));
    if (is(parser->at, ":")) {
        node->kind = NODE_SLICE;
        while (node->children.count < 4) {
            bool given = accept(parser, ":") && !is(parser->at, ":") && !is(parser->at, "]");
            add(node, given ? parse_expression(parser) : NULL);
        }
    }
    expect(parser, "]");
    return node;
}

static struct node *parse_postfix(struct parser *parser) {
    struct node *node = parse_primary(parser);
    for (;;) {
        if (accept(parser, ".")) {
            node = parser->at->kind == LEXEME_NUMBER
                       ? add(wrap(parser, NODE_ITEM, node), constant(parser, parser->at->value))
                       : add(parse_name(parser, NODE_ATTRIBUTE), node);
            parser->at += node->kind == NODE_ITEM;
        } else if (accept(parser, "[")) {
            node = parse_subscript(parser, node);
        } else if (!accept(parser, "(")) {
            return node;
        } else if (node->kind == NODE_NAME) {
            node->kind = NODE_CALL;
            parse_arguments(parser, add(node, NULL));
        } else if (node->kind == NODE_ATTRIBUTE) {
            node->kind = NODE_METHOD;
            parse_arguments(parser, node);
        } else {
            refuse(parser, "calling the value of an expression is not supported");
        }
    }
}

static struct node *parse_filter(struct parser *parser, struct node *subject) {
    struct node *node = add(parse_name(parser, NODE_FILTER), subject);
    return accept(parser, "(") ? parse_arguments(parser, node) : node;
}

static struct node *parse_test(struct parser *parser, struct node *subject) {
    bool negated = accept(parser, "not");
    struct node *node = add(parse_name(parser, NODE_TEST), subject);
    const struct lexeme *next = parser->at;
    bool is_value =
        next->kind == LEXEME_STRING || next->kind == LEXEME_NUMBER || is(next, "[") ||
        is(next, "{") ||
        (next->kind == LEXEME_WORD && !is(next, "else") && !is(next, "or") && !is(next, "and"));
    if (accept(parser, "("))
        parse_arguments(parser, node);
    else if (is_value)
        add(node, parse_postfix(parser));
    return negated ? wrap(parser, NODE_NOT, node) : node;
}

static struct node *operator_new(struct parser *parser, enum operation operation,
                                 struct node *left) {
    struct node *node = wrap(parser, NODE_OPERATOR, left);
    node->operation = operation;
    return node;
}

// A sign binds tighter than a filter. Its second operand is only there to make it binary.
static struct node *parse_signed(struct parser *parser) {
    if (!is(parser->at, "-") && !is(parser->at, "+"))
        return parse_postfix(parser);
    enum operation operation = is(parser->at++, "-") ? OPERATION_NEGATE : OPERATION_AFFIRM;
    descend(parser);
    struct node *node = operator_new(parser, operation, parse_signed(parser));
    parser->nesting--;
    return add(node, constant(parser, json_true()));
}

static struct node *parse_filtered(struct parser *parser) {
    struct node *node = parse_signed(parser);
    while (is(parser->at, "|") || is(parser->at, "is"))
        node = is(parser->at++, "|") ? parse_filter(parser, node) : parse_test(parser, node);
    return node;
}

// Consumes an operator of that precedence, if one is next.
static bool accept_operator(struct parser *parser, enum precedence precedence,
                            enum operation *operation) {
    for (*operation = 0; *operation < OPERATION_COUNT; ++*operation)
        if (operators[*operation].precedence == precedence &&
            accept(parser, operators[*operation].symbol))
            return true;
    return false;
}

static struct node *parse_arithmetic(struct parser *parser, enum precedence precedence) {
    if (precedence == PRECEDENCE_SIGN)
        return parse_filtered(parser);
    struct node *node = parse_arithmetic(parser, precedence + 1);
    for (enum operation operation; accept_operator(parser, precedence, &operation);) {
        node = operator_new(parser, operation, node);
        add(node, parse_arithmetic(parser, precedence + 1));
    }
    return node;
}

// a < b < c is a < b and b < c.
static struct node *parse_comparison(struct parser *parser) {
    struct node *left = parse_arithmetic(parser, PRECEDENCE_SUM), *chain = NULL;
    for (;;) {
        enum operation operation = OPERATION_IN;
        bool negated = accept_two(parser, "not", "in");
        if (!negated && !accept_operator(parser, PRECEDENCE_COMPARISON, &operation))
            return chain ? chain : left;
        struct node *link = operator_new(parser, operation, left);
        left = parse_arithmetic(parser, PRECEDENCE_SUM);
        add(link, left);
        link = negated ? wrap(parser, NODE_NOT, link) : link;
        chain = chain ? add(wrap(parser, NODE_AND, chain), link) : link;
    }
}

static struct node *parse_not(struct parser *parser) {
    size_t count = 0;
    while (accept(parser, "not"))
        count++;
    struct node *node = parse_comparison(parser);
    while (count-- > 0)
        node = wrap(parser, NODE_NOT, node);
    return node;
}

static struct node *parse_and(struct parser *parser) {
    struct node *node = parse_not(parser);
    while (accept(parser, "and"))
        node = add(wrap(parser, NODE_AND, node), parse_not(parser));
    return node;
}

static struct node *parse_or(struct parser *parser) {
    struct node *node = parse_and(parser);
    while (accept(parser, "or"))
        node = add(wrap(parser, NODE_OR, node), parse_and(parser));
    return node;
}

static struct node *parse_expression(struct parser *parser) {
    descend(parser);
    struct node *node = parse_or(parser);
    while (accept(parser, "if")) {
        node = add(wrap(parser, NODE_CONDITIONAL, parse_or(parser)), node);
        add(node, accept(parser, "else") ? parse_expression(parser) : NULL);
    }
    parser->nesting--;
    return node;
}

static struct node *parse_target(struct parser *parser) {
    if (accept(parser, "(")) {
        descend(parser);
        struct node *list = parse_tuple(parser, parse_target);
        parser->nesting--;
        expect(parser, ")");
        return list;
    }
    struct node *name = parse_name(parser, NODE_NAME);
    return accept(parser, ".") ? add(parse_name(parser, NODE_ATTRIBUTE), name) : name;
}

static struct node *parse_statements(struct parser *parser);

// The rest of an opening tag, and the statements up to the tag that continues or ends its block.
static struct node *parse_body(struct parser *parser, bool in_loop) {
    accept(parser, ":");
    expect(parser, "%}");
    bool outer = parser->in_loop;
    parser->in_loop = in_loop;
    descend(parser);
    struct node *body = parse_statements(parser);
    parser->nesting--;
    parser->in_loop = outer;
    return body;
}

static void expect_tag(struct parser *parser, const char *word) {
    accept(parser, "{%");
    expect(parser, word);
}

static struct node *parse_if(struct parser *parser) {
    struct node *node = node_new(parser, NODE_IF);
    do {
        add(node, parse_tuple(parser, parse_or));
        add(node, parse_body(parser, parser->in_loop));
    } while (accept_two(parser, "{%", "elif"));
    if (accept_two(parser, "{%", "else"))
        add(add(node, NULL), parse_body(parser, parser->in_loop));
    expect_tag(parser, "endif");
    return node;
}

static struct node *parse_for(struct parser *parser) {
    struct node *node = wrap(parser, NODE_FOR, parse_tuple(parser, parse_target));
    expect(parser, "in");
    add(node, parse_tuple(parser, parse_or));
    add(node, accept(parser, "if") ? parse_expression(parser) : NULL);
    if (is(parser->at, "recursive"))
        refuse(parser, "a recursive loop is not supported");
    add(node, parse_body(parser, true));
    add(node, accept_two(parser, "{%", "else") ? parse_body(parser, parser->in_loop) : NULL);
    expect_tag(parser, "endfor");
    return node;
}

// Filters, and then the body that they apply to.
static struct node *parse_capture(struct parser *parser, bool filtered, const char *end) {
    struct node *capture = node_new(parser, NODE_CAPTURE), *node = capture;
    for (; filtered; filtered = accept(parser, "|"))
        node = parse_filter(parser, node);
    add(capture, parse_body(parser, false));
    expect_tag(parser, end);
    return node;
}

static struct node *parse_set(struct parser *parser) {
    struct node *node = wrap(parser, NODE_SET, parse_tuple(parser, parse_target));
    if (accept(parser, "="))
        return add(node, parse_tuple(parser, parse_expression));
    return add(node, parse_capture(parser, accept(parser, "|"), "endset"));
}

static struct node *parse_filter_block(struct parser *parser) {
    return wrap(parser, NODE_PRINT, parse_capture(parser, true, "endfilter"));
}

static struct node *parse_macro(struct parser *parser) {
    struct node *node = add(parse_name(parser, NODE_MACRO), NULL);
    expect(parser, "(");
    parse_arguments(parser, node);
    for (size_t index = 1; index < node->children.count; index++) {
        enum node_kind kind = node->children.items[index]->kind;
        if (kind != NODE_NAME && kind != NODE_KEYWORD)
            refuse(parser, "a parameter of %s is not a name", node->name);
    }
    struct node *body = parse_body(parser, false);
    node->children.items[0] = body;
    expect_tag(parser, "endmacro");
    return node;
}

static struct node *parse_generation(struct parser *parser) {
    struct node *node = wrap(parser, NODE_GENERATION, parse_body(parser, false));
    expect_tag(parser, "endgeneration");
    return node;
}

static struct node *parse_jump(struct parser *parser) {
    const struct lexeme *word = parser->at - 1;
    if (!parser->in_loop)
        refuse(parser, "%s is outside a loop", spelling(word));
    return node_new(parser, is(word, "break") ? NODE_BREAK : NODE_CONTINUE);
}

static struct node *parse_tag(struct parser *parser) {
    static const struct {
        const char *word;
        struct node *(*parse)(struct parser *parser);
    } tags[] = {
        {"if", parse_if},       {"for", parse_for},
        {"set", parse_set},     {"filter", parse_filter_block},
        {"macro", parse_macro}, {"generation", parse_generation},
        {"break", parse_jump},  {"continue", parse_jump},
    };
    for (size_t index = 0; index < COUNT_OF(tags); index++)
        if (accept(parser, tags[index].word))
            return tags[index].parse(parser);
    refuse(parser, "the tag \"%s\" is not supported", spelling(parser->at));
    return NULL;
}

static bool ends_body(const struct lexeme *lexeme) {
    return lexeme->kind == LEXEME_END ||
           (is(lexeme, "{%") && (is(lexeme + 1, "elif") || is(lexeme + 1, "else") ||
                                 strncmp(spelling(lexeme + 1), "end", 3) == 0));
}

static struct node *parse_statements(struct parser *parser) {
    struct node *body = node_new(parser, NODE_BODY);
    while (!ends_body(parser->at)) {
        if (accept(parser, "{%")) {
            add(body, parse_tag(parser));
            expect(parser, "%}");
        } else if (accept(parser, "{{")) {
            add(body, wrap(parser, NODE_PRINT, parse_tuple(parser, parse_expression)));
            expect(parser, "}}");
        } else {
            add(body, wrap(parser, NODE_PRINT, constant(parser, parser->at->value)));
            parser->at++;
        }
    }
    return body;
}

static bool parse(struct jinja_template *template, const char *source, struct error *error) {
    size_t bytes = strlen(source);
    if (bytes > JINJA_MAX_SOURCE_BYTES)
        return error_set(error, "the template has %zu bytes, and the limit is %d", bytes,
                         JINJA_MAX_SOURCE_BYTES);
    if (utf8_valid_bytes(source, bytes) < bytes)
        return error_set(error, "the template is not valid UTF-8");
    if (!lexemes_read(&template->lexemes, source, error))
        return false;
    const struct lexeme *first = template->lexemes.list.items;
    struct parser parser = {.template = template,
                            .at = first,
                            .end = first + template->lexemes.list.count - 1,
                            .error = error};
    template->body = parse_statements(&parser);
    if (accept(&parser, "{%"))
        refuse(&parser, "%s belongs to no open block", spelling(parser.at));
    return !parser.failed;
}

struct jinja_template *jinja_parse(const char *source, struct error *error) {
    struct jinja_template *template = NEW(struct jinja_template, 1);
    if (parse(template, source, error))
        return template;
    jinja_free(template);
    return NULL;
}

void jinja_free(struct jinja_template *template) {
    if (!template)
        return;
    for (size_t index = 0; index < template->nodes.count; index++) {
        ARRAY_FREE(&template->nodes.items[index]->children);
        free(template->nodes.items[index]);
    }
    ARRAY_FREE(&template->nodes);
    lexemes_free(&template->lexemes);
    free(template);
}

// Cuts a template into lexemes.
#include "coordinator/text/jinja/lexer.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <string.h>

#include "common/base/text.h"
#include "coordinator/text/jinja/value.h"
#include "coordinator/text/utf8.h"

struct lexer {
    const char *source, *at, *end;
    const char *counted; // `line` is that of this place
    int line;
    struct lexemes *lexemes;
    struct error *error;
};

static int current_line(struct lexer *lexer) {
    for (; lexer->counted < lexer->at; lexer->counted++)
        lexer->line += *lexer->counted == '\n';
    return lexer->line;
}

static bool refuse(struct lexer *lexer, const char *cause) {
    return error_set(lexer->error, "line %d: %s", current_line(lexer), cause);
}

static void emit(struct lexer *lexer, enum lexeme_kind kind, json_t *value) {
    ARRAY_PUSH(&lexer->lexemes->list, (struct lexeme){kind, current_line(lexer), value});
}

static void emit_source(struct lexer *lexer, enum lexeme_kind kind, size_t bytes) {
    emit(lexer, kind, json_stringn_nocheck(lexer->at, bytes));
    lexer->at += bytes;
}

static const char *skip_space(const struct lexer *lexer, const char *at) {
    return text_strip((struct text){at, lexer->end - at}, NULL, STRIP_LEFT).data;
}

// Emits the text up to `tag`, less the white space that the tag takes, and moves inside the tag.
static void read_text(struct lexer *lexer, const char *tag) {
    struct text text = {lexer->at, tag - lexer->at};
    size_t stripped = text_strip(text, NULL, STRIP_RIGHT).bytes;
    bool has_sign = *tag && (tag[2] == '-' || tag[2] == '+');
    if (has_sign && tag[2] == '-') {
        text.bytes = stripped;
    } else if (*tag && !has_sign && tag[1] != '{') {
        const char *newline = memrchr(text.data + stripped, '\n', text.bytes - stripped);
        if (newline)
            text.bytes = newline + 1 - text.data;
        else if (stripped == 0 && (text.data == lexer->source || text.data[-1] == '\n'))
            text.bytes = 0;
    }
    if (text.bytes)
        emit_source(lexer, LEXEME_TEXT, text.bytes);
    lexer->at = *tag ? tag + 2 + has_sign : tag;
}

// If `at` is the tag's `closer`, returns what follows it and the white space that it takes.
static const char *after_closer(const struct lexer *lexer, const char *at, const char *closer) {
    bool is_block = closer[0] != '}';
    if (*at == '-' && text_starts_with(at + 1, closer))
        return skip_space(lexer, at + 3);
    if (*at == '+' && is_block && text_starts_with(at + 1, closer))
        return at + 3;
    return text_starts_with(at, closer) ? at + 2 + (is_block && at[2] == '\n') : NULL;
}

static bool read_escape(struct lexer *lexer, struct buffer *text) {
    static const char letters[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    char letter = *lexer->at;
    size_t width = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    if (width || (letter >= '0' && letter <= '7')) {
        lexer->at += width > 0;
        char digits[9] = {0};
        size_t count = strspn(lexer->at, width ? "0123456789abcdefABCDEF" : "01234567");
        size_t used = width ? width : count < 3 ? count : 3;
        if (count < used)
            return refuse(lexer, "an escape in a string lacks digits");
        long character = strtol(memcpy(digits, lexer->at, used), NULL, width ? 16 : 8);
        if (character > 0x10ffff || (character >= 0xd800 && character <= 0xdfff))
            return refuse(lexer, "an escape in a string names no character");
        utf8_append(text, (int32_t)character);
        lexer->at += used;
    } else if (letter == 'N') {
        return refuse(lexer, "the escape \\N is not supported");
    } else if (letter == '\n') {
        lexer->at++;
    } else if (letter && strchr(letters, letter)) {
        buffer_append(text, meanings + (strchr(letters, *lexer->at++) - letters), 1);
    } else {
        buffer_append(text, "\\", 1);
    }
    return true;
}

static bool read_string(struct lexer *lexer) {
    struct buffer text = {0};
    int line = current_line(lexer);
    const char stops[] = {*lexer->at++, '\\', '\0'};
    bool ok = true;
    for (char stop = '\\'; ok && stop == '\\';) {
        size_t bytes = strcspn(lexer->at, stops);
        buffer_append(&text, lexer->at, bytes);
        stop = lexer->at[bytes];
        lexer->at += bytes + (stop != '\0');
        if (stop == '\\')
            ok = read_escape(lexer, &text);
        else if (!stop)
            ok = error_set(lexer->error, "line %d: a string is never closed", line);
    }
    emit(lexer, LEXEME_STRING, json_stringn_nocheck(text.data, text.bytes));
    buffer_free(&text);
    return ok;
}

static bool read_number(struct lexer *lexer) {
    char *end;
    errno = 0;
    long long integer = strtoll(lexer->at, &end, 10);
    // In items.0.1 the numbers are indices.
    bool real = lexer->at[-1] != '.' &&
                (tolower((uint8_t)*end) == 'e' || (*end == '.' && isdigit((uint8_t)end[1])));
    double number = real ? strtod(lexer->at, &end) : 0;
    if (real ? !isfinite(number) : errno != 0)
        return refuse(lexer, "a number is too large");
    emit(lexer, LEXEME_NUMBER, real ? json_real(number) : json_integer(integer));
    lexer->at = end;
    return true;
}

static bool read_symbol(struct lexer *lexer, int *brackets) {
    static const char *const pairs[] = {"//", "**", "==", "!=", "<=", ">="};
    size_t bytes = strchr("+-*/%~[](){}<>=.:|,", *lexer->at) ? 1 : 0;
    for (size_t index = 0; index < COUNT_OF(pairs); index++)
        bytes = text_starts_with(lexer->at, pairs[index]) ? 2 : bytes;
    if (!bytes) {
        utf8_next(lexer->at, &bytes);
        return error_set(lexer->error, "line %d: unexpected \"%.*s\"", current_line(lexer),
                         (int)bytes, lexer->at);
    }
    *brackets += strchr("([{", *lexer->at) ? 1 : strchr(")]}", *lexer->at) ? -1 : 0;
    emit_source(lexer, LEXEME_SYMBOL, bytes);
    return true;
}

static bool read_tag(struct lexer *lexer, const char *opener, const char *closer) {
    emit(lexer, LEXEME_SYMBOL, json_string(opener));
    int line = current_line(lexer);
    for (int brackets = 0;;) {
        lexer->at = skip_space(lexer, lexer->at);
        const char *next = brackets > 0 ? NULL : after_closer(lexer, lexer->at, closer);
        if (next) {
            emit(lexer, LEXEME_SYMBOL, json_string(closer));
            lexer->at = next;
            return true;
        }
        uint8_t first = *lexer->at;
        bool ok = true;
        if (!first)
            ok = error_set(lexer->error, "line %d: %s is never closed", line, opener);
        else if (first == '"' || first == '\'')
            ok = read_string(lexer);
        else if (isdigit(first))
            ok = read_number(lexer);
        else if (isalpha(first) || first == '_')
            emit_source(lexer, LEXEME_WORD, strspn(lexer->at, JINJA_NAME_CHARACTERS));
        else
            ok = read_symbol(lexer, &brackets);
        if (!ok)
            return false;
    }
}

static bool skip_comment(struct lexer *lexer) {
    for (const char *at = lexer->at; *at; at++) {
        const char *next = after_closer(lexer, at, "#}");
        if (next) {
            lexer->at = next;
            return true;
        }
    }
    return refuse(lexer, "{# is never closed");
}

// If the inside of a tag is `word` alone, returns where its closer starts.
static const char *closer_after_word(const struct lexer *lexer, const char *inside,
                                     const char *word) {
    inside = skip_space(lexer, inside);
    if (!text_starts_with(inside, word))
        return NULL;
    const char *closer = skip_space(lexer, inside + strlen(word));
    return after_closer(lexer, closer, "%}") ? closer : NULL;
}

static bool read_raw(struct lexer *lexer, const char *closer) {
    lexer->at = *closer == '%' ? closer + 2 : after_closer(lexer, closer, "%}");
    for (const char *tag = lexer->at; (tag = strstr(tag, "{%")); tag += 2) {
        closer = closer_after_word(lexer, tag + 2 + (tag[2] == '-' || tag[2] == '+'), "endraw");
        if (closer) {
            read_text(lexer, tag);
            lexer->at = after_closer(lexer, closer, "%}");
            return true;
        }
    }
    return refuse(lexer, "raw is never closed");
}

static bool read_next(struct lexer *lexer) {
    const char *tag = strchrnul(lexer->at, '{');
    while (*tag && !(tag[1] && strchr("{%#", tag[1])))
        tag = strchrnul(tag + 1, '{');
    read_text(lexer, tag);
    if (!*tag)
        return true;
    if (tag[1] == '#')
        return skip_comment(lexer);
    if (tag[1] == '{')
        return read_tag(lexer, "{{", "}}");
    const char *closer = closer_after_word(lexer, lexer->at, "raw");
    return closer ? read_raw(lexer, closer) : read_tag(lexer, "{%", "%}");
}

bool lexemes_read(struct lexemes *lexemes, const char *source, struct error *error) {
    // Every line ends in \n, except the last.
    char *text = text_copy(source), *end = text;
    for (const char *at = source; *at; at++)
        if (*at != '\r' || at[1] != '\n')
            *end++ = *at == '\r' ? '\n' : *at;
    end -= end > text && end[-1] == '\n';
    *end = '\0';
    struct lexer lexer = {text, text, end, text, 1, lexemes, error};
    bool ok = true;
    while (ok && *lexer.at)
        ok = read_next(&lexer);
    emit(&lexer, LEXEME_END, json_string("the end of the template"));
    free(text);
    return ok;
}

void lexemes_free(struct lexemes *lexemes) {
    for (size_t index = 0; index < lexemes->list.count; index++)
        json_decref(lexemes->list.items[index].value);
    ARRAY_FREE(&lexemes->list);
}

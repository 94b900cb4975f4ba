// Escapes text, draws the status, and spells quantities.
#include "common/terminal/terminal.h"

#include <math.h>
#include <stdarg.h>
#include <string.h>
#include <unistd.h>
#include <utf8proc.h>

#define ERASE_BELOW "\r\033[J"

bool terminal_is_live(FILE *stream) {
    const char *kind = getenv("TERM");
    return isatty(fileno(stream)) && !(kind && strcmp(kind, "dumb") == 0);
}

void terminal_escape(struct buffer *buffer, const char *text, bool one_line) {
    buffer_append(buffer, "", 0);
    for (const uint8_t *at = (const uint8_t *)text; *at;) {
        int32_t character;
        ssize_t bytes = utf8proc_iterate(at, -1, &character);
        bool layout = !one_line && (character == '\n' || character == '\t');
        if (bytes > 0 && (layout || utf8proc_category(character) != UTF8PROC_CATEGORY_CC)) {
            buffer_append(buffer, at, bytes);
            at += bytes;
        } else {
            buffer_printf(buffer, "\\x%02x", *at++);
        }
    }
}

static void print(const char *text, bool one_line) {
    struct buffer safe = {0};
    terminal_escape(&safe, text, one_line);
    fprintf(stderr, "%s%s%s", terminal_is_live(stderr) ? ERASE_BELOW : "", safe.data,
            one_line ? "\n" : "");
    buffer_free(&safe);
}

void terminal_line(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = text_format_list(format, arguments);
    va_end(arguments);
    print(text, true);
    free(text);
}

void terminal_text(const char *text) {
    print(text, false);
}

void terminal_error(const struct error *error) {
    char *text = error->hint[0] ? text_format("error: %s\nhint: %s\n", error->message, error->hint)
                                : text_format("error: %s\n", error->message);
    terminal_text(text);
    free(text);
}

void terminal_status(const char *text) {
    if (!terminal_is_live(stderr))
        return;
    struct buffer safe = {0};
    terminal_escape(&safe, text, false);
    for (const char *end = text; (end = strchr(end, '\n')); end++)
        buffer_printf(&safe, "\033[A");
    // Wrapping is off meanwhile, so that a narrow window cuts the lines and their count holds.
    fprintf(stderr, ERASE_BELOW "\033[?7l%s\r\033[?7h", safe.data);
    buffer_free(&safe);
}

static struct phrase phrase_of(const char *format, ...) PRINTF_LIKE(1);

static struct phrase phrase_of(const char *format, ...) {
    struct phrase phrase;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(phrase.text, sizeof phrase.text, format, arguments);
    va_end(arguments);
    return phrase;
}

struct phrase phrase_count(int64_t count) {
    if (count < 1000)
        return phrase_of("%lld", (long long)count);
    return phrase_of("%s,%03d", phrase_count(count / 1000).text, (int)(count % 1000));
}

struct phrase phrase_bytes(int64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    double size = (double)bytes;
    size_t unit = 0;
    for (; size >= 1024 && unit + 1 < COUNT_OF(units); unit++)
        size /= 1024;
    return phrase_of("%.*f %s", unit > 0, size, units[unit]);
}

struct phrase phrase_duration(double seconds) {
    long long whole = llround(seconds);
    if (seconds < 1)
        return phrase_of("%.0f ms", 1000 * seconds);
    if (whole < 60)
        return phrase_of("%.1f s", seconds);
    if (whole < 3600)
        return phrase_of("%lldm %02llds", whole / 60, whole % 60);
    return phrase_of("%lldh %02lldm", whole / 3600, whole / 60 % 60);
}

struct phrase phrase_bar(double share) {
    enum { CELLS = 20, CELL_BYTES = sizeof "█" - 1 };
    struct phrase bar = {""};
    for (size_t cell = 0; cell < CELLS; cell++)
        memcpy(bar.text + cell * CELL_BYTES, (double)cell + 1 <= share * CELLS ? "█" : "░",
               CELL_BYTES);
    return bar;
}

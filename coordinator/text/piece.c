// The normalizations of text: a prefix, a replacement, and NFC.
#include "coordinator/text/piece.h"

#include <string.h>
#include <utf8proc.h>

#include "coordinator/text/utf8.h"

static void rewrite_clear(struct rewrite *rewrite) {
    rewrite->text.bytes = rewrite->origins.count = 0;
}

static void keep(struct rewrite *rewrite, struct piece piece, size_t start, size_t end) {
    buffer_append(&rewrite->text, piece.text + start, end - start);
    for (size_t at = start; piece.origins && at < end; at++)
        ARRAY_PUSH(&rewrite->origins, piece.origins[at]);
}

// Appends text that stands for the piece's byte `at`.
static void insert(struct rewrite *rewrite, struct piece piece, size_t at, const char *text,
                   size_t bytes) {
    buffer_append(&rewrite->text, text, bytes);
    for (size_t index = 0; piece.origins && index < bytes; index++)
        ARRAY_PUSH(&rewrite->origins, piece.origins[at]);
}

// Keeps the rest of the piece, from `start`.
static struct piece finish(struct rewrite *rewrite, struct piece piece, size_t start) {
    keep(rewrite, piece, start, piece.bytes);
    return (struct piece){rewrite->text.data, rewrite->text.bytes,
                          piece.origins ? rewrite->origins.items : NULL, piece.first};
}

struct piece piece_prepend(struct piece piece, const char *prefix, struct rewrite *rewrite) {
    rewrite_clear(rewrite);
    insert(rewrite, piece, 0, prefix, strlen(prefix));
    return finish(rewrite, piece, 0);
}

struct piece piece_replace(struct piece piece, const char *from, const char *to,
                           struct rewrite *rewrite) {
    rewrite_clear(rewrite);
    size_t done = 0, from_bytes = strlen(from);
    for (const char *found;
         (found = memmem(piece.text + done, piece.bytes - done, from, from_bytes));) {
        size_t at = found - piece.text;
        keep(rewrite, piece, done, at);
        insert(rewrite, piece, at, to, strlen(to));
        done = at + from_bytes;
    }
    return finish(rewrite, piece, done);
}

// Marks, and the vowels and final consonants of Hangul. NFC never reaches back over anything else.
static bool joins_previous(int32_t character) {
    if (character < 0x300)
        return false;
    utf8proc_category_t category = utf8proc_category(character);
    return (category >= UTF8PROC_CATEGORY_MN && category <= UTF8PROC_CATEGORY_ME) ||
           (character >= 0x1161 && character <= 0x1175) ||
           (character >= 0x11a8 && character <= 0x11c2);
}

struct part {
    int32_t character, starters_before, combining_class, position;
};

static int compare_parts(const void *left, const void *right) {
    const struct part *a = left, *b = right;
    if (a->starters_before != b->starters_before)
        return a->starters_before - b->starters_before;
    if (a->combining_class != b->combining_class)
        return a->combining_class - b->combining_class;
    return a->position - b->position;
}

struct composer {
    ARRAY(struct part) parts;
    ARRAY(int32_t) characters;
    struct buffer text;
};

// Leaves the NFC of a character and those that join it in `composer->text`. The marks are sorted
// here because utf8proc's own sort is quadratic.
static void compose_cluster(struct composer *composer, const char *text, size_t bytes) {
    composer->parts.count = composer->characters.count = composer->text.bytes = 0;
    int32_t starters = 0;
    for (size_t at = 0; at < bytes;) {
        int32_t parts[4]; // the longest canonical decomposition
        utf8proc_ssize_t count = utf8proc_decompose_char(utf8_next(text, &at), parts,
                                                         COUNT_OF(parts), UTF8PROC_DECOMPOSE, NULL);
        for (utf8proc_ssize_t index = 0; index < count; index++) {
            int32_t class = utf8proc_get_property(parts[index])->combining_class;
            starters += class == 0;
            ARRAY_PUSH(&composer->parts, (struct part){parts[index], starters, class,
                                                       (int32_t)composer->parts.count});
        }
    }
    INVARIANT(composer->parts.count > 0);
    qsort(composer->parts.items, composer->parts.count, sizeof(struct part), compare_parts);
    for (size_t index = 0; index < composer->parts.count; index++)
        ARRAY_PUSH(&composer->characters, composer->parts.items[index].character);
    utf8proc_ssize_t count = utf8proc_normalize_utf32(composer->characters.items,
                                                      (utf8proc_ssize_t)composer->characters.count,
                                                      UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    INVARIANT(count > 0);
    for (utf8proc_ssize_t index = 0; index < count; index++)
        utf8_append(&composer->text, composer->characters.items[index]);
}

struct piece piece_compose(struct piece piece, struct rewrite *rewrite) {
    rewrite_clear(rewrite);
    struct composer composer = {0};
    size_t done = 0;
    for (size_t start = 0, end = 0; start < piece.bytes; start = end) {
        bool plain = utf8_next(piece.text, &end) < 0x300;
        for (size_t next = end;
             end < piece.bytes && joins_previous(utf8_next(piece.text, &next));) {
            end = next;
            plain = false;
        }
        if (plain)
            continue;
        compose_cluster(&composer, piece.text + start, end - start);
        if (composer.text.bytes == end - start &&
            memcmp(composer.text.data, piece.text + start, end - start) == 0)
            continue;
        keep(rewrite, piece, done, start);
        insert(rewrite, piece, start, composer.text.data, composer.text.bytes);
        done = end;
    }
    ARRAY_FREE(&composer.parts);
    ARRAY_FREE(&composer.characters);
    buffer_free(&composer.text);
    return done ? finish(rewrite, piece, done) : piece;
}

void rewrite_free(struct rewrite *rewrite) {
    buffer_free(&rewrite->text);
    ARRAY_FREE(&rewrite->origins);
}

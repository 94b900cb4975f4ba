// Paths that every test program shares. Criterion runs each test in a process of its own.
#include "tests/support/support.h"

#include <libgen.h>
#include <stdarg.h>
#include <stdio.h>

#include "common/base/file.h"

static ARRAY(char *) strings;
static char *scratch_folder;

__attribute__((destructor)) static void clean_up(void) {
    struct error ignored;
    if (scratch_folder)
        folder_remove(scratch_folder, &ignored);
    free(scratch_folder);
    for (size_t i = 0; i < strings.count; i++)
        free(strings.items[i]);
    ARRAY_FREE(&strings);
}

const char *formatted(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = NULL;
    INVARIANT(vasprintf(&text, format, arguments) >= 0);
    va_end(arguments);
    ARRAY_PUSH(&strings, text);
    return text;
}

static const char *within(const char *variable, const char *otherwise, const char *relative) {
    const char *root = getenv(variable);
    return formatted("%s/%s", root ? root : otherwise, relative);
}

const char *source_path(const char *relative) {
    return within("BATON_SOURCE", SOURCE_ROOT, relative);
}

const char *build_path(const char *relative) {
    return within("BATON_BUILD", BUILD_ROOT, relative);
}

const char *test_data_path(const char *relative) {
    if (!getenv("BATON_TEST_DATA"))
        cr_skip_test("BATON_TEST_DATA is not set");
    return within("BATON_TEST_DATA", "", relative);
}

const char *scratch_path(const char *relative) {
    if (!scratch_folder) {
        scratch_folder = text_copy(within("TMPDIR", "/tmp", "baton-test-XXXXXX"));
        cr_assert(mkdtemp(scratch_folder), "cannot create %s", scratch_folder);
    }
    return formatted("%s/%s", scratch_folder, relative);
}

const char *scratch_file(const char *relative, const char *contents) {
    struct error error;
    const char *path = scratch_path(relative);
    char *copy = text_copy(path);
    assert_ok(folder_make(dirname(copy), &error));
    free(copy);
    assert_ok(file_write(path, contents, strlen(contents), &error));
    return path;
}

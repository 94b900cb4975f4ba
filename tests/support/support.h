// Paths and assertions that every test program shares. Returned strings last until the test ends.
#pragma once

#include <criterion/criterion.h>
#include <string.h>

#include "common/base/error.h"

// Asserts that a call which takes `&error` succeeds, or that it fails with `text` in its message.
#define assert_ok(call) cr_assert((call), "%s", error.message)
#define assert_refused(call, text)                                                              \
    do {                                                                                        \
        cr_assert(!(call), "expected an error about \"%s\"", (text));                           \
        cr_assert(strstr(error.message, (text)), "\"%s\" lacks \"%s\"", error.message, (text)); \
    } while (0)

// Defines a test that calls the function with these arguments.
#define TEST_WITH(function, name, ...) \
    Test(function, name) {             \
        function(__VA_ARGS__);         \
    }

const char *formatted(const char *format, ...) PRINTF_LIKE(1);

// Within the checkout and the build tree, which BATON_SOURCE and BATON_BUILD can relocate.
const char *source_path(const char *relative);
const char *build_path(const char *relative);

// Within BATON_TEST_DATA, the folder of public data sets. Skips the test when that is not set.
const char *test_data_path(const char *relative);

// Within a folder of this test's own, which is removed when it ends.
const char *scratch_path(const char *relative);
// Writes such a file, and the folders above it.
const char *scratch_file(const char *relative, const char *contents);

// The pickle reader's refusals and limits.
#include "common/weights/pickle.h"
#include "tests/support/support.h"

static bool is_known(const char *global) {
    return strcmp(global, "collections.OrderedDict") == 0;
}

static bool parses(const char *data, size_t bytes, struct error *error) {
    struct pickle_stream stream = {
        .data = (const unsigned char *)data, .bytes = bytes, .is_known = is_known};
    bool ok = pickle_next(&stream, error);
    pickle_free(&stream);
    return ok;
}

Test(pickle, integers) {
    // pickle.dumps((300, -2, 2**40, -2**33), 2)
    static const unsigned char data[] =
        "\x80\x02(M,\x01J\xfe\xff\xff\xff\x8a\x06\0\0\0\0\0\x01\x8a\x05\0\0\0\0\xfetq\0.";
    static const int64_t expected[] = {300, -2, INT64_C(1) << 40, -(INT64_C(1) << 33)};
    struct error error;
    struct pickle_stream stream = {.data = data, .bytes = sizeof data - 1};
    const struct pickle_value *tuple = pickle_next(&stream, &error);
    assert_ok(tuple);
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        cr_assert_eq(pickle_item(tuple, i, PICKLE_INTEGER)->integer, expected[i]);
    cr_assert_null(pickle_item(tuple, COUNT_OF(expected), PICKLE_INTEGER));
    pickle_free(&stream);
}

Test(pickle, what_it_does_not_know_is_refused) {
    static const char *const cases[][2] = {
        {"cargparse\nNamespace\n)R.", "asks for argparse.Namespace"},
        {"\x8c\x08"
         "datetime\x8c\x04"
         "date\x93.",
         "asks for datetime.date"},
        {"ccollections\nOrderedDict\n)\x81.", "unknown opcode 0x81"},
        {"ccollections\nOrdered", "cut off"},
        {"N", "cut off"},
        {".", "damaged"},
        {"N)R.", "damaged"},
        {"Nt.", "damaged"},
        {"}(Nu.", "damaged"},
        {"N(\x85.", "damaged"},
        {"h\x01.", "damaged"},
        {"Nr\xff\xff\xff\x7f.", "damaged"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct error error;
        assert_refused(parses(cases[i][0], strlen(cases[i][0]), &error), cases[i][1]);
    }
}

Test(pickle, nesting_is_bounded_by_the_limit_on_values) {
    struct error error;
    size_t bytes = MAX_PICKLE_VALUES + 9;
    char *data = memset(NEW(char, bytes), 0x85, bytes); // each wraps a tuple round the last
    data[0] = 'N';
    assert_refused(parses(data, bytes, &error), "more than the limit");
    data[200000] = '.';
    assert_ok(parses(data, bytes, &error));
    free(data);
}

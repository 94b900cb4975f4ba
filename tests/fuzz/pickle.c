// Fuzzes the pickle parser by itself, where no archive's checksum stands in the way.
#include "common/weights/pickle.h"

#include "tests/fuzz/fuzz.h"

static bool is_known(const char *global) {
    return global[0] != '_';
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    struct error error;
    struct pickle_stream stream = {.data = data, .bytes = bytes, .is_known = is_known};
    while (pickle_next(&stream, &error))
        INVARIANT(stream.position <= bytes);
    pickle_free(&stream);
    return 0;
}

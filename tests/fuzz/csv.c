// Fuzzes the reader of data files that are tables.
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    fuzz_rows(FUZZ_FOLDER "/rows.csv", data, bytes);
    return 0;
}

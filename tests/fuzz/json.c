// Fuzzes the reader of data files in JSON and JSON Lines.
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    fuzz_rows(FUZZ_FOLDER "/rows.jsonl", data, bytes);
    return 0;
}

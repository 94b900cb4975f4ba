// Fuzzes the loader of run.json.
#include "tests/fuzz/load_config.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    fuzz_load_config(FUZZ_FOLDER "/run.json", data, bytes);
    return 0;
}

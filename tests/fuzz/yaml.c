// Fuzzes the loader of run.yaml.
#include "tests/fuzz/load_config.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    fuzz_load_config(FUZZ_FOLDER "/run.yaml", data, bytes);
    return 0;
}

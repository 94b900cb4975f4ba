// Fuzzes the reader of safetensors files.
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    fuzz_weights(FUZZ_FOLDER "/model.safetensors", data, bytes);
    return 0;
}

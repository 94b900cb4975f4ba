// Fuzzes the reader of torch.save's files, zipped or not.
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    fuzz_weights(FUZZ_FOLDER "/pytorch_model.bin", data, bytes);
    return 0;
}

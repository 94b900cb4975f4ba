// Fuzzes the reader of a checkpoint's manifest, beside the shards that tools/fuzz puts there.
#include "common/checkpoint/checkpoint.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    fuzz_write(FUZZ_FOLDER "/checkpoint.json", data, bytes);
    struct error error;
    struct checkpoint *checkpoint = checkpoint_open(FUZZ_FOLDER, &error);
    if (checkpoint)
        checkpoint_verify(checkpoint, 0, &error);
    checkpoint_close(checkpoint);
    return 0;
}

// Fuzzes the decoder of control messages. One that it accepts must encode to the same length.
#include "common/control/message.h"

#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    struct error error;
    struct message message;
    if (!message_decode(data, bytes, &message, &error))
        return 0;
    struct buffer encoded = {0};
    message_encode(&message, &encoded);
    INVARIANT(encoded.bytes == bytes);
    buffer_free(&encoded);
    message_free(&message);
    return 0;
}

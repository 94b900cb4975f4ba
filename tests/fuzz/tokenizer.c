// Fuzzes the reader of tokenizer.json, and runs a text through each tokenizer that it accepts.
#include "coordinator/text/tokenizer.h"

#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    static const char text[] = "<s> It's  12345 naïve 日本語 🙂\r\n\t<|endoftext|></s> ";
    fuzz_write(FUZZ_FOLDER "/tokenizer.json", data, bytes);
    struct error error;
    struct tokenizer *tokenizer = tokenizer_open(FUZZ_FOLDER, NULL, &error);
    struct encoding encoding = {0};
    struct buffer decoded = {0};
    if (tokenizer && tokenizer_encode(tokenizer, text, sizeof text - 1,
                                      ENCODE_ADD_SPECIAL | ENCODE_OFFSETS, &encoding, &error))
        tokenizer_decode(tokenizer, encoding.ids.items, encoding.ids.count, DECODE_KEEP_SPECIAL,
                         &decoded);
    buffer_free(&decoded);
    encoding_free(&encoding);
    tokenizer_close(tokenizer);
    return 0;
}

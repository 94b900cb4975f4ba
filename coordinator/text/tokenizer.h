// A model's tokenizer, as Hugging Face folders hold it: text to token ids and back.
//
// An open tokenizer never changes, so any number of threads may use it at once.
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "common/base/memory.h"

enum {
    TOKENIZER_MAX_FILE_BYTES = 128 << 20,
    TOKENIZER_MAX_TOKENS = 1 << 22,      // in the vocabulary; also bounds every id
    TOKENIZER_MAX_TEXT_BYTES = 64 << 20, // in one call to tokenizer_encode
};

enum { TOKEN_NONE = -1 };

struct tokenizer;

// What run.json may say in place of the folder. NULL leaves a setting as the folder has it.
struct tokenizer_overrides {
    const char *eos_token;              // the text of one token, which becomes special
    const char *chat_template;          // Jinja source
    const json_t *chat_template_kwargs; // an object of variables for the template
};

// Reads tokenizer.json, or vocab.json and merges.txt, and the settings beside them. Where a class
// of transformers would put a pipeline of its own in place of tokenizer.json's, the file wins.
// `overrides` may be NULL, and is copied. A chat template that cannot be parsed is an error only
// once used.
struct tokenizer *tokenizer_open(const char *folder, const struct tokenizer_overrides *overrides,
                                 struct error *error);
void tokenizer_close(struct tokenizer *tokenizer); // NULL is fine

// Writes into an existing folder the files from which tokenizer_open and transformers'
// AutoTokenizer load this tokenizer, overrides included.
bool tokenizer_save(const struct tokenizer *tokenizer, const char *folder, struct error *error);

int32_t tokenizer_size(const struct tokenizer *tokenizer);        // the largest id, plus one
int32_t tokenizer_start_token(const struct tokenizer *tokenizer); // or TOKEN_NONE
int32_t tokenizer_end_token(const struct tokenizer *tokenizer);   // or TOKEN_NONE

bool tokenizer_is_special(const struct tokenizer *tokenizer, int32_t token); // one that it has

// The id of the token that the vocabulary spells `name`, or TOKEN_NONE.
int32_t tokenizer_find(const struct tokenizer *tokenizer, const char *name);
// How the vocabulary spells the token; empty for an id that none has.
const char *tokenizer_name(const struct tokenizer *tokenizer, int32_t token);

// Equal for two tokenizers that turn every text into the same ids, whichever files they came from.
// The end token and the chat template are left out: see chat_digest.
uint64_t tokenizer_digest(const struct tokenizer *tokenizer);

// Token ids, empty when zeroed.
struct encoding {
    ARRAY(int32_t) ids;
    ARRAY(int32_t) offsets; // with ENCODE_OFFSETS: the byte of the text at which each token starts
};

void encoding_free(struct encoding *encoding);

enum encode_flags {
    ENCODE_PLAIN = 0,
    ENCODE_ADD_SPECIAL = 1, // with the tokens that the tokenizer puts round a text, such as its BOS
    ENCODE_OFFSETS = 2,     // offsets never decrease; an added BOS has 0, an added EOS has `bytes`
};

// Replaces the contents of `encoding`, keeping its memory. Special tokens that the text spells out
// become their ids. Text that is not UTF-8 is an error.
bool tokenizer_encode(const struct tokenizer *tokenizer, const char *text, size_t bytes,
                      unsigned flags, struct encoding *encoding, struct error *error);

enum decode_mode { DECODE_SKIP_SPECIAL, DECODE_KEEP_SPECIAL };

// Appends valid UTF-8, with U+FFFD for bytes that form no character; it may contain NUL. An id
// outside the vocabulary gives nothing. Afterwards `text->data` is never NULL.
void tokenizer_decode(const struct tokenizer *tokenizer, const int32_t *ids, size_t count,
                      enum decode_mode mode, struct buffer *text);

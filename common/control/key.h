// A job's key. Whoever has it may join the job over TCP, and no one else learns or tells it
// anything.
//
// It is one CURVE key pair, which both ends of a connection prove that they hold. The file has the
// secret half, as a line of Z85.
#pragma once

#include <stdint.h>

#include "common/base/error.h"

enum { KEY_BYTES = 32 };

struct job_key {
    uint8_t secret[KEY_BYTES], public[KEY_BYTES];
};

// Refuses a file that other users can read or write.
bool job_key_read(const char *path, struct job_key *key, struct error *error);
// Makes the file and its folder first, unless it is there.
bool job_key_provide(const char *path, struct job_key *key, struct error *error);

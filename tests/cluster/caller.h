// Calls a job as something other than a proper remote. Each returns the outcome: "refused" if the
// handshake failed, "assign" for admission, or else the exit status and the reason that it was
// given.
#pragma once

// With the key in the file, and this build and device unless others are named.
const char *call_as(const char *place, const char *key_file, const char *build, const char *device);
const char *call_with_noise(const char *place, const char *key_file);
const char *call_without_curve(const char *place);
// Knows the job's public key, which is enough for CURVE itself, but holds another.
const char *call_with_public_key(const char *place, const char *key_file, const char *own_key_file);

// Makes a key file, unless it is there. Returns its secret, in hexadecimal.
const char *key_in(const char *key_file);

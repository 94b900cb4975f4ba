// Checks a file's contents against its ETag, which at the hub is their digest: the SHA-256 of a
// large file, and git's SHA-1 of any other.
#pragma once

#include <openssl/evp.h>
#include <stdbool.h>
#include <stdint.h>

// Whether the ETag has the form of either. A mirror may make up its own.
bool hub_etag_is_digest(const char *etag);

// A digest of the ETag's kind, for a file of `bytes`, that the caller feeds with EVP_DigestUpdate
// and frees with EVP_MD_CTX_free.
EVP_MD_CTX *hub_digest_begin(const char *etag, int64_t bytes);

// Ends the digest. True too for an ETag that is no digest.
bool hub_digest_matches(EVP_MD_CTX *digest, const char *etag);

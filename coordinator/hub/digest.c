// The two digests that name the hub's files.
#include "coordinator/hub/digest.h"

#include <inttypes.h>
#include <string.h>
#include <strings.h>

#include "common/base/error.h"

enum { SHA1_DIGITS = 40, SHA256_DIGITS = 64 };

bool hub_etag_is_digest(const char *etag) {
    size_t digits = strspn(etag, "0123456789abcdefABCDEF");
    return !etag[digits] && (digits == SHA1_DIGITS || digits == SHA256_DIGITS);
}

EVP_MD_CTX *hub_digest_begin(const char *etag, int64_t bytes) {
    bool is_git_blob = strlen(etag) == SHA1_DIGITS;
    EVP_MD_CTX *digest = EVP_MD_CTX_new();
    INVARIANT(digest && EVP_DigestInit_ex(digest, is_git_blob ? EVP_sha1() : EVP_sha256(), NULL));
    if (is_git_blob) {
        char header[32];
        int length = snprintf(header, sizeof header, "blob %" PRId64, bytes);
        EVP_DigestUpdate(digest, header, (size_t)length + 1); // with its NUL
    }
    return digest;
}

bool hub_digest_matches(EVP_MD_CTX *digest, const char *etag) {
    unsigned char value[EVP_MAX_MD_SIZE];
    unsigned bytes = 0;
    EVP_DigestFinal_ex(digest, value, &bytes);
    char digits[2 * EVP_MAX_MD_SIZE + 1] = "";
    for (size_t i = 0; i < bytes; i++)
        snprintf(digits + 2 * i, 3, "%02x", value[i]);
    return !hub_etag_is_digest(etag) || strcasecmp(digits, etag) == 0;
}

// Makes and reads key files.
#include "common/control/key.h"

#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zmq.h>

#include "common/base/file.h"

enum { KEY_CHARACTERS = KEY_BYTES * 5 / 4, MAX_FILE_BYTES = 4096 };

static bool decode(const char *text, struct job_key *key) {
    char secret[KEY_CHARACTERS + 2], public[KEY_CHARACTERS + 1], more;
    return text && sscanf(text, "%41s %c", secret, &more) == 1 &&
           strlen(secret) == KEY_CHARACTERS && zmq_z85_decode(key->secret, secret) &&
           zmq_curve_public(public, secret) == 0 && zmq_z85_decode(key->public, public);
}

bool job_key_read(const char *path, struct job_key *key, struct error *error) {
    const char *remedy =
        "use the job's key file: job.key in its output_dir, or its cluster.key_file";
    struct stat status;
    if (stat(path, &status) == 0 && S_ISREG(status.st_mode) && status.st_mode & 077) {
        error_set(error, "the key file %s is open to other users", path);
        return error_hint(error, "give it mode 0600, with chmod");
    }
    struct buffer text = {0};
    bool ok = file_read(path, MAX_FILE_BYTES, &text, error) &&
              (decode(text.data, key) || error_set(error, "%s does not hold a key", path));
    buffer_free(&text);
    return ok || error_hint(error, "%s", remedy);
}

// The file is private from its first moment, appears whole, and replaces no other.
static bool create(const char *path, struct error *error) {
    char secret[KEY_CHARACTERS + 1], public[KEY_CHARACTERS + 1];
    if (zmq_curve_keypair(public, secret) != 0)
        return error_system(error, "ZeroMQ cannot make a CURVE key");
    char *draft = text_format("%s.XXXXXX", path);
    int descriptor = mkstemp(draft);
    bool ok = (descriptor >= 0 && dprintf(descriptor, "%s\n", secret) == KEY_CHARACTERS + 1 &&
               fsync(descriptor) == 0 && (link(draft, path) == 0 || errno == EEXIST)) ||
              error_system(error, "cannot write the key file %s", path);
    if (descriptor >= 0) {
        close(descriptor);
        unlink(draft);
    }
    free(draft);
    return ok;
}

bool job_key_provide(const char *path, struct job_key *key, struct error *error) {
    char *copy = text_copy(path);
    bool ok = path_exists(path) || (folder_make(dirname(copy), error) && create(path, error));
    free(copy);
    return ok && job_key_read(path, key, error);
}

// The hub's environment variables, read as huggingface_hub reads them.
#pragma once

#include "common/base/error.h"

struct hub_environment {
    char *endpoint; // without a last slash
    char *cache;
    char *token;                 // NULL if there is none, or it is not to be sent
    const char *offline_by;      // the variable that forbids requests, or NULL
    const char *certificates;    // a file or a folder to trust instead of the system's, or NULL
    const char *certificates_by; // the variable that names it
    long metadata_seconds;       // the silence that a request for a listing or a size may have
    long download_seconds;       // the same for a file's contents
    bool without_links;
};

// It is to be freed whether or not this succeeds.
bool hub_environment_read(struct hub_environment *environment, struct error *error);
void hub_environment_free(struct hub_environment *environment);

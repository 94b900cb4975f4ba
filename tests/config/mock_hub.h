// A hub on loopback, with a second port for its large files, served by a thread of the test.
#pragma once

#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#define MOCK_COMMIT "0123456789abcdef0123456789abcdef01234567"
#define MOCK_LATER_COMMIT "fedcba9876543210fedcba9876543210fedcba98"

struct mock_file {
    const char *name, *contents; // a NULL name ends the list
    bool large;                  // redirected to the second port
};

// A test sets the first group of fields between calls, and reads the second.
struct mock_hub {
    const struct mock_file *files;
    const char *refusal;   // a status and headers to answer everything with
    const char *refused;   // if set, only requests that start so get that, such as "HEAD"
    int refusals_left;     // if above 0, only so many get it
    const char *commit;    // that every branch stands at, instead of MOCK_COMMIT
    const char *etag;      // instead of each file's own
    const char *surplus;   // sent after each file's contents
    size_t cut_after;      // bytes of a large file that each reply has before it breaks off
    int corrupt_downloads; // so many have a wrong first byte
    bool ignores_ranges;

    _Atomic int requests, downloads, tokens_at_hub, tokens_elsewhere;
    _Atomic size_t large_bytes;
    char listed[256]; // the last path that asked for a list of files

    struct pollfd listeners[2];
    int ports[2];
    pthread_t thread;
};

// Also points the environment at it, with an empty cache in the scratch folder "home".
void mock_hub_start(struct mock_hub *hub);
void mock_hub_stop(struct mock_hub *hub);

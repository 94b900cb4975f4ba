// Where a job's leader listens, as users write it and as ZeroMQ needs it.
#pragma once

#include "common/base/error.h"

struct address {
    char host[256]; // a name, a number, or * for every interface
    int port;       // -1 if none was written
};

// Reads HOST or HOST:PORT, with or without tcp:// before it. An IPv6 number goes in brackets.
bool address_parse(const char *text, struct address *address, struct error *error);

struct endpoint {
    char text[128]; // tcp://NUMBER:PORT, or ipc://PATH
};

// Where to listen so as to be found at the address. `*loopback` says that only this host can.
bool address_to_listen(const struct address *address, struct endpoint *endpoint, bool *loopback,
                       struct error *error);

enum presence {
    PRESENT,
    ABSENT,     // the host answers, and nothing listens there
    UNREACHABLE // there is no telling
};

// Opens a connection and closes it again, within a few seconds. Fills in `endpoint` or `error`.
enum presence address_probe(const struct address *address, struct endpoint *endpoint,
                            struct error *error);

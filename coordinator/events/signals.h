// The signals that ask something of the coordinator. They only set flags, which its waits look at.
#pragma once

#include <stdbool.h>

void signals_install(void);

int signals_stop(void); // SIGINT, SIGTERM or SIGHUP if one has come, else 0

// Whether SIGUSR1 has come since the last call.
bool signals_take_request(void);

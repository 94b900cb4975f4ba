// Lets through a CURVE handshake only for a client that holds the job's key. ZeroMQ asks about each
// by its ZAP protocol, and a thread answers, so a busy coordinator keeps no one waiting.
#pragma once

#include "common/control/key.h"

struct authenticator;

// Guards every CURVE server of the ZeroMQ context.
struct authenticator *authenticator_open(void *context, const struct job_key *key);
// Takes NULL. Call it after the context has been terminated.
void authenticator_close(struct authenticator *authenticator);

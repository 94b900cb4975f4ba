// A job's status, for people.
#pragma once

#include <jansson.h>

#include "common/base/memory.h"

// A worker beats ten times a second while it waits, and between its operations while it works.
#define SILENCE_SECONDS 1.0

// `status` is from status_read, and has been through process_state_add.
void job_view(struct buffer *page, const char *folder, json_t *status);

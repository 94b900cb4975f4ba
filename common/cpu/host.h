// The host's memory: how much of it there is, and files of it that processes can share.
#pragma once

#include <stdint.h>

#include "common/base/error.h"

// What is installed, or the tightest limit of this process's control groups if that is less.
int64_t host_memory_bytes(void);

// The descriptor of `bytes` of zeroed POSIX shared memory that has no name, or -1.
int host_shared_create(int64_t bytes, struct error *error);

// Takes the pages of a range now, so that a full /dev/shm is an error here and not SIGBUS later.
bool host_shared_extend(int descriptor, int64_t offset, int64_t bytes, struct error *error);

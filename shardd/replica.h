// Both ends of the copying of the generating model: a job's shardd reads pieces of it, and a
// replica's stores them. Either refuses a message that does not follow from its own account.
#pragma once

#include "common/job/pieces.h"
#include "shardd/holding.h"

// Answers a READ. The whole model must be there, at `version`.
bool replica_read(struct worker *worker, int64_t version, const struct message *message,
                  struct error *error);

// Takes in a PIECE. The memory must not be lent.
bool replica_store(struct worker *worker, struct copied *copied, const struct message *message,
                   struct error *error);

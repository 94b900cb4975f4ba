// Puts the generating model where a lease for generation has it: whole, or under tensor parallelism
// this rank's slice of it. Every rank must do the same.
#pragma once

#include "shardd/holding.h"

void gather_generator(const struct holdings *holdings);

// Decoding with each partition of the keys in a block of its own.
#pragma once

#include "cuda/attention/partials.cuh"

// How many rows one launch can take, at the greatest length of the page table. May be none.
int split_rows(const attention &op);

// Queues the partial sums of some rows. With `optional`, the device leaves them out where it would
// be faster to give each row one block.
partials split_decode(cuda_context *context, const attention &op, int first_row, int rows,
                      bool optional);

// Queues the merging of sums that were not optional.
void split_merge(cuda_context *context, const attention &op, const partials &from);

// The arguments of each operation that a back end provides, and with them its definition.
//
// Pointers are device memory. `void *` data has the back end's dtype; arithmetic is fp32, rounded
// once where a result is stored. Matrices are row-major, and dense unless a stride (in elements) is
// given. Widths and strides are multiples of 8, and pointers of 16 bytes. Any count may be zero.
// Memory that is not an input holds garbage, NaN included. `float *d_...` are gradients of
// weights: they are added to, and skipped when NULL.
//
// Two rules make training exact. A forward result for one row has the same bits whatever the other
// rows are, and whichever of `attention` and `attention_decode` computed it. A backward result has
// the same bits every time that the same call is made.
#pragma once

#include "common/backend/operations/activation.h"
#include "common/backend/operations/add.h"
#include "common/backend/operations/attention.h"
#include "common/backend/operations/delta.h"
#include "common/backend/operations/experts.h"
#include "common/backend/operations/flat.h"
#include "common/backend/operations/linear.h"
#include "common/backend/operations/nf4.h"
#include "common/backend/operations/norm.h"
#include "common/backend/operations/rows.h"
#include "common/backend/operations/tokens.h"

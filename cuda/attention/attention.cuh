// The attention entries of the back end's table. operations.h says what they compute.
#pragma once

#include "cuda/context.cuh"

void cuda_attention(backend *, const attention *);
void cuda_attention_decode(backend *, const attention *);
void cuda_attention_backward(backend *, const attention_backward *);

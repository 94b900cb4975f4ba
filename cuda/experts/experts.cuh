// The entries of the back end's table for mixtures of experts.
#pragma once

#include "cuda/context.cuh"

void cuda_install_experts(backend *table);

// route.cu
void cuda_route(backend *, const route *);
void cuda_route_backward(backend *, const route_backward *);

// rows.cu
void cuda_grouped_activate_backward(backend *, const grouped_activate_backward *);
void cuda_combine(backend *, const combine *);
void cuda_combine_backward(backend *, const combine_backward *);

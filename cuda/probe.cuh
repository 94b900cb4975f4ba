// Looks at the host's GPUs, and makes no context on any.
#pragma once

#include "cuda/context.cuh"

// The two entries of `backend_provider`.
bool cuda_count_devices(int *count, error *error);
bool cuda_describe_device(int device, device_info *info, error *error);

// Fails for a device that is too old.
bool cuda_read_properties(int device, cudaDeviceProp *properties, error *error);
// Returns the name of the first call that the driver lacks, or null.
const char *cuda_find_driver(cuda_driver *driver);

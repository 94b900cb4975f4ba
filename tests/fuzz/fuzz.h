// What the fuzz targets share. Each hands libFuzzer's bytes to one parser, which may refuse them
// but must not crash, leak or hang. tools/fuzz builds and runs them.
#pragma once

#include "common/base/memory.h"

// Where the parsers that read files find them, within the working directory.
#define FUZZ_FOLDER "fuzz-input"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);

// Replaces a file in FUZZ_FOLDER. Unlike file_write, it does not wait for the disk.
void fuzz_write(const char *path, const void *data, size_t bytes);

// Opens the bytes as a model's weights, and checks what the store promises about each tensor.
void fuzz_weights(const char *path, const uint8_t *data, size_t bytes);

// Reads the bytes as a data file, and each of its rows for every task.
void fuzz_rows(const char *path, const uint8_t *data, size_t bytes);

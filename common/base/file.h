// Whole files and folders.
#pragma once

#include <jansson.h>
#include <stddef.h>

#include "common/base/error.h"
#include "common/base/memory.h"

char *path_join(const char *folder, const char *name); // the caller frees it
bool path_exists(const char *path);
bool path_is_folder(const char *path);
bool folder_has(const char *folder, const char *name);

// Whether the file that was opened as `folder`/`name` has since been removed, moved or replaced.
bool file_is_displaced(int descriptor, const char *folder, const char *name);

// Appends the file to `contents`. A file of more than `limit_bytes` is refused unread.
bool file_read(const char *path, size_t limit_bytes, struct buffer *contents, struct error *error);

// Fills the empty `text` likewise, but without a byte-order mark.
bool file_read_text(const char *path, size_t limit_bytes, struct buffer *text, struct error *error);

// Replaces the file: after a crash at any moment it has either its old or its new contents.
bool file_write(const char *path, const void *data, size_t bytes, struct error *error);

// Parses a file that may start with a byte-order mark. `flags` are jansson's.
json_t *file_read_json(const char *path, size_t limit_bytes, size_t flags, struct error *error);
bool file_write_json(const char *path, const json_t *value, struct error *error);

bool folder_make(const char *path, struct error *error);   // and its parents; it may exist
bool folder_remove(const char *path, struct error *error); // and its contents; it may be missing

// Whether folder_make, and then writing there, may be expected to work. It makes nothing.
bool folder_check_writable(const char *path, struct error *error);

// Renames `from` to `to`, and returns once the rename is on the disk.
bool path_commit(const char *from, const char *to, struct error *error);

// How an output folder tells who is using it: `lock` is held for as long as a coordinator works in
// the folder, and `status.json` is the status board as that last wrote it down, with the name of
// the job's rendezvous, where the live board is.
#pragma once

#include "common/control/board.h"
#include "common/control/rendezvous.h"

// Returns a descriptor that holds the lock until it is closed, or -1.
int status_lock(const char *output_dir, struct error *error);

// Fails if `output_dir` is no longer the folder in which `lock` was taken. It may then be another
// job's, so nothing more may be written or removed there.
bool status_check_lock(int lock, const char *output_dir, struct error *error);

// `rendezvous` is NULL once the job has ended.
bool status_write(const char *output_dir, const struct board *board,
                  const struct rendezvous *rendezvous, struct error *error);

// The job as it is now: from the live board if it is running, and else as it was left.
json_t *status_read(const char *output_dir, struct error *error);

bool status_is_running(const char *output_dir);
bool status_check_free(const char *output_dir, struct error *error); // fails if one is
bool status_is_finished(const char *output_dir);
// Where the job's workers meet, or met if they were all killed.
bool status_find_rendezvous(const char *output_dir, struct rendezvous *rendezvous);

// Removes the rendezvous of an earlier job whose every process was killed. Needs the lock.
void status_clear_remains(const char *output_dir);

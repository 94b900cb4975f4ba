// Waits for a thread that writes.
#include "shardd/disk.h"

#include <stdio.h>
#include <unistd.h>

bool disk_task_join(struct disk_task *task, struct worker *worker, struct error *error) {
    for (int64_t seen = 0; !task->done; usleep(1000)) {
        if (seen != task->blocks)
            worker_progress(worker);
        seen = task->blocks;
        worker->slot->beats++;
        snprintf(worker->slot->waiting_for, sizeof worker->slot->waiting_for, "the disk");
    }
    pthread_join(task->thread, NULL);
    worker_progress(worker);
    *error = task->error;
    return task->ok;
}

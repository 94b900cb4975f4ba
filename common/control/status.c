// The lock and the status file of an output folder.
#include "common/control/status.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "common/base/file.h"

enum { MAX_STATUS_BYTES = 16 << 20 };

static int open_lock(const char *output_dir, int flags) {
    char *path = path_join(output_dir, "lock");
    int descriptor = open(path, flags | O_CLOEXEC, 0666);
    free(path);
    return descriptor;
}

static bool refuse_busy(const char *output_dir, struct error *error) {
    error_set(error, "output_dir: another job is running in %s", output_dir);
    return error_hint(error, "wait for it, stop it, or choose another output_dir");
}

int status_lock(const char *output_dir, struct error *error) {
    if (!folder_make(output_dir, error))
        return -1;
    int descriptor = open_lock(output_dir, O_RDWR | O_CREAT);
    if (descriptor >= 0 && fcntl(descriptor, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK}) == 0)
        return descriptor;
    if (descriptor >= 0 && errno == EAGAIN) {
        refuse_busy(output_dir, error);
    } else {
        error_system(error, "output_dir: cannot write in %s", output_dir);
        error_hint(error, "choose a folder that you may write to");
    }
    if (descriptor >= 0)
        close(descriptor);
    return -1;
}

bool status_check_lock(int lock, const char *output_dir, struct error *error) {
    if (!file_is_displaced(lock, output_dir, "lock"))
        return true;
    error_set(error, "output_dir: %s, or its lock, was removed or replaced while the job ran",
              output_dir);
    return error_hint(error, "this job has left what is there now alone; run it again in a folder "
                             "of its own");
}

bool status_is_running(const char *output_dir) {
    int descriptor = open_lock(output_dir, O_RDONLY);
    if (descriptor < 0)
        return false;
    struct flock lock = {.l_type = F_RDLCK};
    bool locked = fcntl(descriptor, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
    close(descriptor);
    return locked;
}

bool status_check_free(const char *output_dir, struct error *error) {
    return !status_is_running(output_dir) || refuse_busy(output_dir, error);
}

bool status_write(const char *output_dir, const struct board *board,
                  const struct rendezvous *rendezvous, struct error *error) {
    json_t *status = board_to_json(board, false);
    if (rendezvous)
        json_object_set_new(status, "rendezvous", json_string(rendezvous->folder));
    char *path = path_join(output_dir, "status.json");
    bool ok = file_write_json(path, status, error);
    free(path);
    json_decref(status);
    return ok;
}

static json_t *read_file(const char *output_dir, struct error *error) {
    char *path = path_join(output_dir, "status.json");
    json_t *status = file_read_json(path, MAX_STATUS_BYTES, 0, error);
    if (!status)
        error_hint(error, "give the output_dir of a job that has been started");
    free(path);
    return status;
}

static bool find_rendezvous(const json_t *status, struct rendezvous *rendezvous) {
    const char *folder = json_string_value(json_object_get(status, "rendezvous"));
    struct error ignored;
    return folder && rendezvous_find(rendezvous, folder, &ignored);
}

json_t *status_read(const char *output_dir, struct error *error) {
    json_t *status = read_file(output_dir, error);
    struct rendezvous rendezvous;
    struct board *board = NULL;
    if (find_rendezvous(status, &rendezvous) && status_is_running(output_dir))
        board = board_open(rendezvous.board, ACCESS_READ, &(struct error){0});
    if (board) {
        json_decref(status);
        status = board_to_json(board, true);
        board_close(board);
    }
    json_object_del(status, "rendezvous");
    return status;
}

bool status_is_finished(const char *output_dir) {
    json_t *status = read_file(output_dir, &(struct error){0});
    const char *phase = json_string_value(json_object_get(status, "phase"));
    bool finished = phase && strcmp(phase, "finished") == 0;
    json_decref(status);
    return finished;
}

bool status_find_rendezvous(const char *output_dir, struct rendezvous *rendezvous) {
    json_t *status = read_file(output_dir, &(struct error){0});
    bool found = find_rendezvous(status, rendezvous);
    json_decref(status);
    return found;
}

void status_clear_remains(const char *output_dir) {
    struct rendezvous rendezvous;
    if (status_find_rendezvous(output_dir, &rendezvous))
        rendezvous_remove(&rendezvous);
}

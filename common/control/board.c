// Maps the status board, and turns it into JSON.
#include "common/control/board.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/memory.h"

static const uint64_t BOARD_FORMAT = 0x4452414f42000000 + 1; // "BOARD", and the version

static size_t board_bytes(int32_t worker_count) {
    return sizeof(struct board) + worker_count * sizeof(struct board_worker);
}

static struct board *map(int descriptor, size_t bytes, enum access access) {
    int protection = access == ACCESS_WRITE ? PROT_READ | PROT_WRITE : PROT_READ;
    void *memory = mmap(NULL, bytes, protection, MAP_SHARED, descriptor, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

struct board *board_create(const char *name, int32_t ranks, struct error *error) {
    size_t bytes = board_bytes(ranks * WORKER_ROLES);
    int descriptor = shm_open(name, O_RDWR | O_CREAT | O_EXCL, 0600);
    struct board *board = NULL;
    if (descriptor >= 0 && (errno = posix_fallocate(descriptor, 0, (off_t)bytes)) == 0)
        board = map(descriptor, bytes, ACCESS_WRITE);
    if (board) {
        board->worker_count = ranks * WORKER_ROLES;
        board->format = BOARD_FORMAT;
    } else {
        error_system(error, "cannot create the status board in /dev/shm");
        error_hint(error, "check that /dev/shm is mounted, writable and not full");
    }
    if (descriptor >= 0)
        close(descriptor);
    return board;
}

struct board *board_open(const char *name, enum access access, struct error *error) {
    int descriptor = shm_open(name, access == ACCESS_WRITE ? O_RDWR : O_RDONLY, 0);
    struct stat status;
    struct board *board = NULL;
    if (descriptor >= 0 && fstat(descriptor, &status) == 0)
        board = map(descriptor, status.st_size, access);
    if (!board) {
        error_system(error, "cannot open the status board %s", name);
    } else if (board->format != BOARD_FORMAT ||
               board_bytes(board->worker_count) != (size_t)status.st_size) {
        error_set(error, "the status board %s is from another version of Baton", name);
        munmap(board, status.st_size);
        board = NULL;
    }
    if (descriptor >= 0)
        close(descriptor);
    return board;
}

void board_close(struct board *board) {
    if (board)
        munmap(board, board_bytes(board->worker_count));
}

// A text of the board, which may lack its NUL for a moment. An empty one is null.
#define TEXT(field) \
    ((field)[0] ? json_stringn((field), strnlen((field), sizeof(field))) : json_null())

static json_t *model_to_json(const struct board *board, int32_t index, bool running) {
    const struct board_overview *overview = &board->overview;
    const struct board_model *model = &overview->models[index];
    json_t *leases = json_array(), *shards = json_array();
    for (int32_t i = 0; running && i < board->worker_count; i++) {
        struct process_id id = worker_numbered(i);
        if (board->workers[i].process.pid && board->workers[i].slot.leased & model_bit(index))
            json_array_append_new(leases, json_string(process_name(id.role, id.rank).text));
    }
    for (int32_t rank = 0; rank < overview->ranks; rank++) {
        json_t *place =
            overview->device == DEVICE_CPU || model->on_host
                ? json_string("cpu")
                : json_sprintf("cuda:%d", rank % overview->node_ranks % overview->devices);
        json_array_append_new(shards, json_pack("{si sI sI so}", "rank", rank, "bytes",
                                                (json_int_t)model->bytes, "gathered_bytes",
                                                (json_int_t)model->gathered_bytes, "place", place));
    }
    return json_pack("{so? so? sI so so}", "name", TEXT(model->name), "state", TEXT(model->state),
                     "version", (json_int_t)model->version, "leases", leases, "shards", shards);
}

static json_t *process_to_json(struct process_id id, struct board_process process, bool attached) {
    return json_pack("{ss ss si si sb si so?}", "name", process_name(id.role, id.rank).text, "role",
                     role_name(id.role), "rank", id.rank, "pid", process.pid, "attached", attached,
                     "restarts", process.restarts, "host", TEXT(process.host));
}

static json_t *memory_to_json(const struct board_overview *overview) {
    json_t *memory = json_object();
    for (enum region_id region = 0; region < REGION_COUNT; region++)
        json_object_set_new(memory, region_name(region),
                            json_integer(overview->region_bytes[region]));
    return memory;
}

json_t *board_to_json(const struct board *board, bool running) {
    const struct board_overview *overview = &board->overview;
    json_t *models = json_array(), *processes = json_array();
    for (int32_t i = 0; i < overview->model_count; i++)
        json_array_append_new(models, model_to_json(board, i, running));
    json_array_append_new(processes,
                          process_to_json((struct process_id){.role = ROLE_COORDINATOR},
                                          (struct board_process){.pid = overview->pid}, false));
    for (int32_t i = 0; i < board->worker_count; i++) {
        const struct board_slot *slot = &board->workers[i].slot;
        if (!board->workers[i].process.pid && !board->workers[i].process.restarts)
            continue; // the job has no use for it
        struct process_id id = worker_numbered(i);
        json_t *process =
            process_to_json(id, board->workers[i].process, id.rank >= overview->ranks);
        json_object_set_new(process, "activity", TEXT(slot->activity));
        json_object_set_new(process, "waiting_for", TEXT(slot->waiting_for));
        json_object_set_new(process, "beats", json_integer((json_int_t)slot->beats));
        json_array_append_new(processes, process);
    }
    return json_pack("{sb so? sI sI so? so so so}", "running", running, "task",
                     TEXT(overview->task), "step", (json_int_t)overview->step, "steps",
                     (json_int_t)overview->steps, "phase", TEXT(overview->phase), "models", models,
                     "processes", processes, "region_bytes", memory_to_json(overview));
}

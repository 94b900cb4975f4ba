// Whom the supervisor blames, with this test beating for children that only sleep.
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "coordinator/engine/supervisor.h"
#include "tests/support/support.h"

enum { RANKS = 3 };

static pid_t sleeper(void) {
    pid_t pid = fork();
    while (pid == 0 && prctl(PR_SET_PDEATHSIG, SIGKILL) == 0)
        pause();
    cr_assert_gt(pid, 0);
    return pid;
}

// When one rank's GPU hangs, its peers wait for it in a collective, and all of them still beat.
Test(supervisor, a_stall_names_every_worker_that_is_waiting) {
    struct error error;
    struct board *board =
        memory_new(1, sizeof *board + sizeof(struct board_worker) * RANKS * WORKER_ROLES);
    board->worker_count = RANKS * WORKER_ROLES;
    board->overview.ranks = RANKS;
    struct supervisor supervisor = {.board = board, .log_folder = "logs", .timeout_seconds = 0.05};
    supervisor_init(&supervisor, 0);
    for (int32_t rank = 0; rank < RANKS; rank++) {
        struct worker_process *process = supervisor_process(&supervisor, ROLE_TRAIND, rank);
        process->pid = sleeper();
        process->running = true;
        if (rank > 0)
            snprintf(board->workers[worker_number(ROLE_TRAIND, rank)].slot.activity, NOTE_BYTES,
                     "pass");
    }
    while (!supervisor_process(&supervisor, ROLE_TRAIND, 1)->kill_reason[0]) {
        for (int32_t i = 0; i < board->worker_count; i++)
            board->workers[i].slot.beats++;
        assert_ok(supervisor_check(&supervisor, &error));
        usleep(1000);
    }

    cr_assert_str_empty(supervisor_process(&supervisor, ROLE_TRAIND, 0)->kill_reason);
    for (int reaped = 0; reaped < 2; usleep(1000)) {
        if (!supervisor_reap(&supervisor, &error))
            continue;
        cr_assert(strstr(error.message, "any of traind.1, traind.2"), "%s", error.message);
        reaped++;
    }
    supervisor_close(&supervisor, 0);
    free(board);
}

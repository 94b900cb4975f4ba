// Plays a coordinator that has gone wrong to a real shardd, which must refuse and exit.
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/number.h"
#include "common/control/board.h"
#include "common/control/channel.h"
#include "common/control/rendezvous.h"
#include "tests/core/sample_jobs.h"
#include "tests/support/support.h"

TestSuite(shardd, .timeout = 120);

enum { POLICY = 1, REFERENCE = 2 }; // as bits

struct rig {
    struct rendezvous rendezvous;
    struct board *board;
    struct channel channel;
    struct process_id id;
    pid_t pid;
    struct message last; // that it sent
};

// Returns the type of the next message, or NONE if the shardd has exited with a failure.
static int next_message(struct rig *rig) {
    struct error error;
    struct message message;
    int status;
    while (channel_receive(&rig->channel, &rig->id, &message, &error) != RECEIVED_MESSAGE) {
        if (waitpid(rig->pid, &status, WNOHANG) == rig->pid) {
            cr_assert(WIFEXITED(status) && WEXITSTATUS(status) == EXIT_FAILURE);
            return NONE;
        }
        channel_wait(&rig->channel, NULL, -1, 0.01);
    }
    message_free(&rig->last);
    rig->last = message;
    return (int)message.type;
}

static int ask(struct rig *rig, struct message message) {
    channel_send(&rig->channel, &rig->id, &message);
    return next_message(rig);
}

static struct rig start(void) {
    struct error error;
    struct rig rig = {0};
    assert_ok(rendezvous_create(&rig.rendezvous, &error));
    assert_ok(rig.board = board_create(rig.rendezvous.board, 1, &error));
    const char *program = build_path("shardd/shardd"), *parent = formatted("%d", getpid());
    rig.pid = fork();
    if (rig.pid == 0) {
        if (freopen("/dev/null", "w", stderr))
            execl(program, program, "--job", rig.rendezvous.folder, "--rank", "0", "--incarnation",
                  "0", "--parent", parent, NULL);
        _exit(127);
    }
    assert_ok(channel_listen(&rig.channel, rig.rendezvous.control, NULL, &error));
    cr_assert_eq(next_message(&rig), MESSAGE_HELLO);
    return rig;
}

static int configure(struct rig *rig, bool replica) {
    struct error error;
    struct job *job = job_of(shape_of(source_path("tests/fixtures/models/llama")), 0);
    job_add_reference(job);
    job->generator = 0;
    job->replica = replica;
    struct demand demand = {8, true, 8, 8, 1, 1, 4, 4, .minibatches = 1, .updates = 1};
    struct plan_request request = free_request(demand, GIB, GIB);
    assert_ok(plan_job(job, &request, &error));
    int reply = ask(
        rig, (struct message){MESSAGE_CONFIGURE, .configure = {job, &(struct device_binding){0}}});
    free(job);
    return reply;
}

static struct rig start_configured(void) {
    struct rig rig = start();
    cr_assert_eq(configure(&rig, false), MESSAGE_READY);
    return rig;
}

static int open_cycle(struct rig *rig, enum purpose purpose, model_set models, int64_t version) {
    return ask(rig, (struct message){MESSAGE_OPEN, 1,
                                     .cycle = &(struct cycle){purpose, models, {version}}});
}

static struct rig start_cycle(enum purpose purpose, model_set models) {
    struct rig rig = start_configured();
    cr_assert_eq(open_cycle(&rig, purpose, models, 0), MESSAGE_OPENED);
    return rig;
}

static int close_cycle(struct rig *rig, uint64_t cycle_id, model_set commit) {
    struct close_request closing = {commit, {{.epsilon = 1, .correction1 = 1, .correction2 = 1}}};
    return ask(rig, (struct message){MESSAGE_CLOSE, cycle_id, .close = &closing});
}

static void assert_refusal(struct rig *rig, int reply, const char *reason) {
    message_free(&rig->last);
    struct error error = rig->board->workers[worker_number(ROLE_SHARDD, 0)].slot.failure;
    channel_close(&rig->channel);
    board_close(rig->board);
    rendezvous_remove(&rig->rendezvous);
    assert_refused(reply != NONE, reason);
}

Test(shardd, refuses_a_cycle_before_its_job) {
    struct rig rig = start();
    assert_refusal(&rig, open_cycle(&rig, PURPOSE_TRAIN, POLICY, 0), "out of order");
}

Test(shardd, refuses_a_second_job) {
    struct rig rig = start_configured();
    assert_refusal(&rig, configure(&rig, false), "out of order");
}

Test(shardd, refuses_a_cycle_within_a_cycle) {
    struct rig rig = start_cycle(PURPOSE_GENERATE, POLICY);
    assert_refusal(&rig, open_cycle(&rig, PURPOSE_TRAIN, POLICY, 0), "open already");
}

Test(shardd, refuses_a_version_that_it_has_left_behind) {
    struct rig rig = start_cycle(PURPOSE_TRAIN, POLICY);
    cr_assert_eq(close_cycle(&rig, 1, POLICY), MESSAGE_CLOSED);
    cr_assert_eq(open_cycle(&rig, PURPOSE_GENERATE, POLICY, 1), MESSAGE_OPENED);
    cr_assert_eq(close_cycle(&rig, 1, 0), MESSAGE_CLOSED);
    assert_refusal(&rig, open_cycle(&rig, PURPOSE_GENERATE, POLICY, 0), "another version");
}

Test(shardd, refuses_to_apply_an_update_twice) {
    struct rig rig = start_cycle(PURPOSE_TRAIN, POLICY);
    cr_assert_eq(close_cycle(&rig, 1, POLICY), MESSAGE_CLOSED);
    assert_refusal(&rig, close_cycle(&rig, 1, POLICY), "not open");
}

Test(shardd, refuses_to_close_another_cycle) {
    struct rig rig = start_cycle(PURPOSE_TRAIN, POLICY);
    assert_refusal(&rig, close_cycle(&rig, 2, 0), "not open");
}

Test(shardd, refuses_an_update_after_generation) {
    struct rig rig = start_cycle(PURPOSE_GENERATE, POLICY);
    assert_refusal(&rig, close_cycle(&rig, 1, POLICY), "not trained");
}

Test(shardd, refuses_to_update_a_model_from_outside_the_cycle) {
    struct rig rig = start_cycle(PURPOSE_TRAIN, REFERENCE);
    assert_refusal(&rig, close_cycle(&rig, 1, POLICY), "not trained");
}

Test(shardd, refuses_to_update_a_frozen_model) {
    struct rig rig = start_cycle(PURPOSE_TRAIN, REFERENCE);
    assert_refusal(&rig, close_cycle(&rig, 1, REFERENCE), "frozen");
}

Test(shardd, refuses_to_export_memory_that_is_lent) {
    struct rig rig = start_cycle(PURPOSE_TRAIN, POLICY);
    assert_refusal(
        &rig, ask(&rig, (struct message){MESSAGE_EXPORT, 2, .export = &(struct export_request){0}}),
        "is lent");
}

Test(shardd, refuses_a_lease) {
    struct rig rig = start_configured();
    assert_refusal(&rig, ask(&rig, (struct message){MESSAGE_GRANT, 1, .cycle = &(struct cycle){0}}),
                   "cannot take");
}

static int read_piece(struct rig *rig, int64_t version, int64_t number) {
    return ask(rig, (struct message){MESSAGE_READ, .piece.label = &(struct piece_label){
                                                       version, number, .digest = 0}});
}

Test(shardd, refuses_to_read_weights_that_are_not_gathered) {
    struct rig rig = start_cycle(PURPOSE_TRAIN, POLICY);
    assert_refusal(&rig, read_piece(&rig, 0, 0), "not gathered");
}

// Sends a replica the first piece as it is, and then `number` with one of its bytes changed or not.
static void assert_replica_refuses(int64_t number, char change, bool opens, const char *reason) {
    struct rig source = start_cycle(PURPOSE_GENERATE, POLICY), replica = start();
    cr_assert_eq(configure(&replica, true), MESSAGE_READY);
    int reply = MESSAGE_STORED;
    for (int round = 0; round < 2; round++) {
        cr_assert_eq(reply, MESSAGE_STORED);
        cr_assert_eq(read_piece(&source, 0, round * number), MESSAGE_PIECE);
        ((char *)source.last.piece.bytes.items)[99] ^= (char)(round * change);
        channel_send(&replica.channel, &replica.id, &source.last);
        reply = next_message(&replica);
    }
    if (opens && reply == MESSAGE_STORED)
        reply = open_cycle(&replica, PURPOSE_GENERATE, POLICY, 0);
    assert_refusal(&source, read_piece(&source, 1, 0), "no such piece");
    assert_refusal(&replica, reply, reason);
}

Test(shardd, as_a_replica_refuses_a_damaged_piece) {
    assert_replica_refuses(1, 1, false, "does not match its digest");
}

Test(shardd, as_a_replica_refuses_a_gap) {
    assert_replica_refuses(2, 0, false, "out of order");
}

Test(shardd, as_a_replica_lends_nothing_until_it_has_all) {
    assert_replica_refuses(1, 0, true, "lacks some of the weights");
}

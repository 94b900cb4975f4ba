// Plays a coordinator that has gone wrong to a real shardd, which must refuse and exit.
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/number.h"
#include "common/control/board.h"
#include "common/control/channel.h"
#include "common/control/rendezvous.h"
#include "tests/core/cast.h"
#include "tests/support/support.h"

TestSuite(shardd, .timeout = 120);

enum { POLICY = 1, REFERENCE = 2 }; // as bits

struct stage {
    struct rendezvous rendezvous;
    struct board *board;
    struct channel channel;
    struct process_id id;
    pid_t pid;
    struct message last; // that it sent
};

// Returns the type of the next message, or NONE if the shardd has exited with a failure.
static int next_message(struct stage *stage) {
    struct error error;
    struct message message;
    int status;
    while (channel_receive(&stage->channel, &stage->id, &message, &error) != RECEIVED_MESSAGE) {
        if (waitpid(stage->pid, &status, WNOHANG) == stage->pid) {
            cr_assert(WIFEXITED(status) && WEXITSTATUS(status) == EXIT_FAILURE);
            return NONE;
        }
        channel_wait(&stage->channel, NULL, -1, 0.01);
    }
    message_free(&stage->last);
    stage->last = message;
    return (int)message.type;
}

static int ask(struct stage *stage, enum message_type type, uint64_t request, const void *body) {
    channel_send(&stage->channel, &stage->id,
                 &(struct message){type, request,
                                   .parts = {{body, body != NULL},
                                             {&(struct seat){0}, type == MESSAGE_CONFIGURE}}});
    return next_message(stage);
}

static struct stage start(void) {
    struct error error;
    struct stage stage = {0};
    assert_ok(rendezvous_create(&stage.rendezvous, &error));
    assert_ok(stage.board = board_create(stage.rendezvous.board, 1, &error));
    const char *program = build_path("shardd/shardd"), *parent = formatted("%d", getpid());
    stage.pid = fork();
    if (stage.pid == 0) {
        if (freopen("/dev/null", "w", stderr))
            execl(program, program, "--job", stage.rendezvous.folder, "--rank", "0",
                  "--incarnation", "0", "--parent", parent, NULL);
        _exit(127);
    }
    assert_ok(channel_listen(&stage.channel, stage.rendezvous.control, NULL, &error));
    cr_assert_eq(next_message(&stage), MESSAGE_HELLO);
    return stage;
}

static int configure(struct stage *stage, bool replica) {
    struct error error;
    struct job *job = job_of(shape_of(source_path("tests/fixtures/models/llama")), 0);
    job_add_reference(job);
    job->generator = 0;
    job->replica = replica;
    struct demand demand = {8, true, 8, 8, 1, 1, 4, 4, 1, 1};
    struct plan_request request = free_request(demand, GIB, GIB);
    assert_ok(plan_job(job, &request, &error));
    int reply = ask(stage, MESSAGE_CONFIGURE, 0, job);
    free(job);
    return reply;
}

static struct stage start_configured(void) {
    struct stage stage = start();
    cr_assert_eq(configure(&stage, false), MESSAGE_READY);
    return stage;
}

static int open_turn(struct stage *stage, enum purpose purpose, model_set models, int64_t version) {
    return ask(stage, MESSAGE_OPEN, 1, &(struct turn){purpose, models, {version}});
}

static struct stage start_turn(enum purpose purpose, model_set models) {
    struct stage stage = start_configured();
    cr_assert_eq(open_turn(&stage, purpose, models, 0), MESSAGE_OPENED);
    return stage;
}

static int close_turn(struct stage *stage, uint64_t ticket, model_set commit) {
    struct closing closing = {commit, {{.epsilon = 1, .correction1 = 1, .correction2 = 1}}};
    return ask(stage, MESSAGE_CLOSE, ticket, &closing);
}

static void assert_refusal(struct stage *stage, int reply, const char *reason) {
    message_free(&stage->last);
    struct error error = stage->board->workers[worker_number(ROLE_SHARDD, 0)].slot.failure;
    channel_close(&stage->channel);
    board_close(stage->board);
    rendezvous_remove(&stage->rendezvous);
    assert_refused(reply != NONE, reason);
}

Test(shardd, refuses_a_turn_before_its_job) {
    struct stage stage = start();
    assert_refusal(&stage, open_turn(&stage, PURPOSE_TRAIN, POLICY, 0), "out of order");
}

Test(shardd, refuses_a_second_job) {
    struct stage stage = start_configured();
    assert_refusal(&stage, configure(&stage, false), "out of order");
}

Test(shardd, refuses_a_turn_within_a_turn) {
    struct stage stage = start_turn(PURPOSE_GENERATE, POLICY);
    assert_refusal(&stage, open_turn(&stage, PURPOSE_TRAIN, POLICY, 0), "open already");
}

Test(shardd, refuses_a_version_that_it_has_left_behind) {
    struct stage stage = start_turn(PURPOSE_TRAIN, POLICY);
    cr_assert_eq(close_turn(&stage, 1, POLICY), MESSAGE_CLOSED);
    cr_assert_eq(open_turn(&stage, PURPOSE_GENERATE, POLICY, 1), MESSAGE_OPENED);
    cr_assert_eq(close_turn(&stage, 1, 0), MESSAGE_CLOSED);
    assert_refusal(&stage, open_turn(&stage, PURPOSE_GENERATE, POLICY, 0), "another version");
}

Test(shardd, refuses_to_apply_an_update_twice) {
    struct stage stage = start_turn(PURPOSE_TRAIN, POLICY);
    cr_assert_eq(close_turn(&stage, 1, POLICY), MESSAGE_CLOSED);
    assert_refusal(&stage, close_turn(&stage, 1, POLICY), "not open");
}

Test(shardd, refuses_to_close_another_turn) {
    struct stage stage = start_turn(PURPOSE_TRAIN, POLICY);
    assert_refusal(&stage, close_turn(&stage, 2, 0), "not open");
}

Test(shardd, refuses_an_update_after_generation) {
    struct stage stage = start_turn(PURPOSE_GENERATE, POLICY);
    assert_refusal(&stage, close_turn(&stage, 1, POLICY), "not trained");
}

Test(shardd, refuses_to_update_a_model_from_outside_the_turn) {
    struct stage stage = start_turn(PURPOSE_TRAIN, REFERENCE);
    assert_refusal(&stage, close_turn(&stage, 1, POLICY), "not trained");
}

Test(shardd, refuses_to_update_a_frozen_model) {
    struct stage stage = start_turn(PURPOSE_TRAIN, REFERENCE);
    assert_refusal(&stage, close_turn(&stage, 1, REFERENCE), "frozen");
}

Test(shardd, refuses_to_export_memory_that_is_lent) {
    struct stage stage = start_turn(PURPOSE_TRAIN, POLICY);
    assert_refusal(&stage, ask(&stage, MESSAGE_EXPORT, 2, &(struct export_request){0}), "is lent");
}

Test(shardd, refuses_a_lease) {
    struct stage stage = start_configured();
    assert_refusal(&stage, ask(&stage, MESSAGE_GRANT, 1, &(struct turn){0}), "cannot take");
}

static int read_piece(struct stage *stage, int64_t version, int64_t number) {
    return ask(stage, MESSAGE_READ, 0, &(struct piece_label){version, number, 0});
}

Test(shardd, refuses_to_read_weights_that_are_not_gathered) {
    struct stage stage = start_turn(PURPOSE_TRAIN, POLICY);
    assert_refusal(&stage, read_piece(&stage, 0, 0), "not gathered");
}

// Sends a replica the first piece as it is, and then `number` with one of its bytes changed or not.
static void assert_replica_refuses(int64_t number, char change, bool opens, const char *reason) {
    struct stage source = start_turn(PURPOSE_GENERATE, POLICY), replica = start();
    cr_assert_eq(configure(&replica, true), MESSAGE_READY);
    int reply = MESSAGE_STORED;
    for (int round = 0; round < 2; round++) {
        cr_assert_eq(reply, MESSAGE_STORED);
        cr_assert_eq(read_piece(&source, 0, round * number), MESSAGE_PIECE);
        ((char *)source.last.parts[1].items)[99] ^= (char)(round * change);
        channel_send(&replica.channel, &replica.id, &source.last);
        reply = next_message(&replica);
    }
    if (opens && reply == MESSAGE_STORED)
        reply = open_turn(&replica, PURPOSE_GENERATE, POLICY, 0);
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

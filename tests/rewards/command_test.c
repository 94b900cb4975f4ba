// A reward that is a program: its protocol, its failures, and its life and death.
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/file.h"
#include "tests/rewards/trial.h"

TestSuite(command, .timeout = 120);

static const char *script(const char *text, const char *settings) {
    scratch_file("reward.sh", text);
    return formatted("{'command': ['sh', 'reward.sh'], 'name': 'mine'%s}", settings);
}

static const char *contents(const char *relative) {
    struct error error;
    struct buffer text = {0};
    assert_ok(file_read(scratch_path(relative), 1 << 20, &text, &error));
    const char *result = formatted("%s", text.data);
    buffer_free(&text);
    return result;
}

Test(command, text_reaches_it_as_one_line_of_json) {
    assert_totals("1", script("read -r line; printf '%s' \"$line\" > seen; echo 1; cat", ""),
                  "{'prompt': 'Q', 'completion': '$(x)\\né', 'row': {'n': [1]}}");
    cr_assert_str_eq(contents("seen"),
                     "{\"prompt\":\"Q\",\"completion\":\"$(x)\\n\\u00E9\",\"row\":{\"n\":[1]}}");
}

Test(command, every_form_of_answer_is_read) {
    const char *reward = script("for answer in 1.5 null '{\"reward\": -2, \"why\": NaN}' nan .5 "
                                "'{\"reward\": Infinity}' true; do read -r _; echo $answer; done",
                                "");
    assert_totals("1 nan 0.5 nan -2 nan 1.5", reward, "{}, {}, {}, {}, {}, {}, {}");
}

Test(command, a_sample_may_be_larger_than_a_pipe) {
    assert_totals("300039", script("head -n 1 | wc -c", ""),
                  formatted("{'completion': '%*s'}", 300000, ""));
}

Test(command, failures_give_the_row_and_the_programs_own_words) {
    assert_fails(
        "reward \"mine\", row 100: the process exited with status 3; it last wrote: no key",
        script("while read -r line; do case $line in *bad*) echo no key >&2; exit 3;; esac;"
               " echo 1; done",
               ""),
        "{'completion': 'bad'}, {}");
    assert_fails("killed by signal 15", script("kill $$", ""), "{}");
    assert_fails("its answer is not a reward: loading", script("read -r _; echo loading", ""),
                 "{}");
    assert_fails("not a reward: {\"score\": 1}", script("read -r _; echo '{\"score\": 1}'", ""),
                 "{}");
    assert_fails("more than one line", script("read -r _; printf '1\\n2\\n'", ""), "{}");
    assert_fails("no answer within 0.2 seconds", script("sleep 600", ", 'timeout_seconds': 0.2"),
                 "{}");
    assert_fails("longer than 16 MiB", script("read -r _; cat /dev/zero", ""), "{}");
    assert_fails("cannot run baton-no-such-program", "{'command': ['baton-no-such-program']}",
                 "{}");
}

Test(command, a_dead_process_is_replaced_and_asked_again) {
    const char *reward = script("echo >> starts; read -r _; echo 1; read -r _; kill -9 $$", "");
    assert_totals("1 1 1 1 1 1", reward, "{}, {}, {}, {}, {}, {}");
    cr_assert_eq(strlen(contents("starts")), 6);
}

Test(command, a_sample_that_always_kills_it_is_tried_four_times) {
    assert_fails("exited with status 1", script("read -r _; echo >> calls; exit 1", ""), "{}");
    cr_assert_eq(strlen(contents("calls")), 4);
}

static void assert_hint(const char *hint, const char *list) {
    struct error error;
    cr_assert_null(trial_open(list, &error));
    cr_assert(strstr(error.hint, hint), "%s: %s", error.message, error.hint);
}

Test(command, each_reason_not_to_start_has_its_own_hint) {
    assert_hint("on the PATH", "{'command': ['baton-no-such-program']}");
    assert_hint("check the path", "{'command': ['./absent']}");
    assert_hint("check its directory", "{'command': ['sh'], 'directory': 'absent'}");
    const char *path = scratch_file("windows", "#!/bin/sh\r\necho 1\r\n");
    assert_hint("chmod +x", "{'command': ['./windows']}");
    cr_assert(chmod(path, 0700) == 0);
    assert_hint("Windows line ends", "{'command': ['./windows']}");
    cr_assert(chmod(scratch_file("bare", "echo 1\n"), 0700) == 0);
    assert_hint("#!/bin/sh", "{'command': ['./bare']}");
}

Test(command, the_limit_on_open_files_is_raised_or_named) {
    const char *reward = script("while read -r _; do echo 1; done", ", 'concurrency': 600");
    struct rlimit limit;
    cr_assert(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    if (limit.rlim_max >= 4096) {
        cr_assert(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, 4096}) == 0);
        assert_totals("1", reward, "{}");
    }
    trial_close();
    cr_assert(setrlimit(RLIMIT_NOFILE, &(struct rlimit){256, 256}) == 0);
    assert_hint("ulimit -n", reward);
}

// Neither child can answer until the other has been asked.
Test(command, children_run_at_once) {
    cr_assert(mkfifo(scratch_path("meeting"), 0600) == 0);
    const char *reward = script("read -r line; case $line in *left*) echo 2 > meeting; echo 1;;"
                                " *) cat meeting;; esac; cat",
                                ", 'concurrency': 2");
    assert_totals("1 2", reward, "{'completion': 'left'}, {'completion': 'right'}");
}

Test(command, signals_start_at_their_defaults_in_a_group_of_its_own) {
    signal(SIGINT, SIG_IGN);
    const char *reward =
        "{'command': ['sh', '-c', 'read -r _; exec cat /proc/self/status /proc/self/stat > seen']}";
    assert_fails("exited with status 0", reward, "{}");
    const char *seen = contents("seen");
    cr_assert(strstr(seen, "SigBlk:\t0000000000000000"), "%s", seen);
    cr_assert_eq(strtoull(strstr(seen, "SigIgn:") + 7, NULL, 16) & 0x7fffffff, 0, "%s", seen);
    char *after_parent;
    (void)strtol(strstr(seen, "(cat) R") + 7, &after_parent, 10);
    cr_assert_neq(strtol(after_parent, NULL, 10), getpgrp());
}

static void await_hang_up(int fifo) {
    char byte;
    while (poll(&(struct pollfd){fifo, POLLIN, 0}, 1, 60 * 1000) == 1)
        if (read(fifo, &byte, 1) == 0)
            return;
    cr_assert_fail("a process has outlived its reward");
}

// The script and a child of its own hold a FIFO open, so it hangs up when both are gone.
static int open_witness(const char **reward) {
    cr_assert(mkfifo(scratch_path("witness"), 0600) == 0);
    *reward = script("exec 3> witness; sleep 600 & echo >&3; sleep 600", "");
    return open(scratch_path("witness"), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
}

Test(command, closing_abandons_work_and_leaves_nothing) {
    struct error error;
    const char *reward;
    int witness = open_witness(&reward);
    struct rewards *rewards;
    assert_ok(rewards = trial_open(reward, &error));
    rewards_begin(rewards, 0, 1, 1);
    batch_submit(rewards, 0, NULL);
    cr_assert_eq(poll(&(struct pollfd){witness, POLLIN, 0}, 1, 60 * 1000), 1);
    cr_assert_eq(rewards_poll(rewards, &error), REWARDS_WAITING);
    trial_close();
    await_hang_up(witness);
    cr_assert_eq(waitpid(-1, NULL, WNOHANG), -1);
}

Test(command, children_and_theirs_die_with_a_killed_coordinator) {
    struct error error;
    const char *reward;
    int witness = open_witness(&reward);
    scratch_file("samples.json", "[{}]");
    json_t *config = parsed(formatted("{'task': 'score', 'output_dir': 'out', 'data': {'train': "
                                      "'x'}, 'rewards': [%s]}",
                                      reward));
    const char *path = scratch_path("run.json"), *program = build_path("tests/rewards/rewards_run");
    assert_ok(file_write_json(path, config, &error));
    json_decref(config);
    int samples = open(scratch_path("samples.json"), O_RDONLY | O_CLOEXEC);
    pid_t coordinator = fork();
    if (coordinator == 0) {
        dup2(samples, STDIN_FILENO);
        execl(program, program, path, NULL);
        _exit(127);
    }
    cr_assert_eq(poll(&(struct pollfd){witness, POLLIN, 0}, 1, 60 * 1000), 1);
    kill(coordinator, SIGKILL);
    waitpid(coordinator, NULL, 0);
    await_hang_up(witness);
}

Test(command, a_late_value_stays_out_of_the_next_batch) {
    struct error error;
    struct rewards *rewards;
    cr_assert(mkfifo(scratch_path("gate"), 0600) == 0);
    assert_ok(rewards = trial_open(script("read -r _; cat gate; read -r _; echo 2", ""), &error));
    rewards_begin(rewards, 0, 1, 1);
    batch_submit(rewards, 0, NULL);
    int gate = open(scratch_path("gate"), O_WRONLY | O_CLOEXEC); // returns once it is at work
    rewards_begin(rewards, 0, 1, 1);
    batch_submit(rewards, 0, NULL);
    cr_assert_eq(write(gate, "1\n", 2), 2);
    close(gate);
    assert_ok(batch_wait(rewards, &error));
    cr_assert_eq(rewards_total(rewards, 0), 2);
}

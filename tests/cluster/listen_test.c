// Who gets in: a job listens only if asked, and admits only callers with its key and its numbers.
#include <sys/stat.h>

#include "tests/cluster/caller.h"
#include "tests/cluster/hosts.h"
#include "tests/cluster/paced.h"

#define KEY "job/job.key"

struct listener {
    struct job *job;
    const char *place;
};

static struct listener open_listener(const char *settings) {
    const char *place = formatted("tcp://127.0.0.1:%d", free_port());
    return (struct listener){
        paced_start(job_set(paced_job("job", settings), "cluster.listen=%s", place)), place};
}

Test(listener, nothing_listens_unless_asked) {
    hosts_make();
    struct job *job = paced_start(paced_job("job", "ranks_per_node=2"));
    const char *tables[] = {"/proc/thread-self/net/tcp", "/proc/thread-self/net/udp"};
    for (size_t i = 0; i < COUNT_OF(tables); i++)
        cr_assert(strchr(file_text(tables[i]), '\n')[1] == '\0', "%s", file_text(tables[i]));
    cr_assert(!path_exists(job_path(job, "job.key")));
    paced_allow(PACED_STEPS);
    cr_assert_eq(job_wait(job), 0);
}

Test(listener, opens_to_the_key_alone) {
    struct listener listener = open_listener("");
    struct stat status;
    cr_assert(stat(scratch_path(KEY), &status) == 0 && (status.st_mode & 0777) == 0600);
    cr_assert_str_neq(key_in("other.key"), key_in(KEY));
    job_fails(attachment_new("attachment", listener.place, "other.key"), 2,
              "refused the key in other.key");
    cr_assert_str_eq(call_without_curve(listener.place), "refused");
    cr_assert_str_eq(call_with_public_key(listener.place, KEY, "other.key"), "refused");
    cr_assert_str_eq(call_with_public_key(listener.place, KEY, KEY), "assign");
    paced_finish(listener.job, "");
}

Test(listener, a_key_file_may_have_been_saved_on_another_system) {
    const char *secret = key_in(KEY);
    const char *copy =
        scratch_file("copy.key", formatted("\r\n %.40s \r\n\r\n", file_text(scratch_path(KEY))));
    cr_assert(chmod(copy, 0400) == 0);
    cr_assert_str_eq(key_in("copy.key"), secret);
}

Test(listener, refuses_what_it_cannot_read_and_goes_on) {
    struct listener listener = open_listener("");
    cr_assert_str_eq(call_with_noise(listener.place, KEY),
                     "2 the job cannot read this program's messages");
    paced_finish(listener.job, "");
}

Test(listener, refuses_numbers_that_could_differ) {
    struct listener listener = open_listener("");
    cr_assert(strstr(call_as(listener.place, KEY, "9.9.9+other", NULL),
                     "2 the job refused a gend on elsewhere: its build of Baton is 9.9.9+other"));
    cr_assert(strstr(call_as(listener.place, KEY, NULL, "an abacus"),
                     "it would compute on an abacus, and the job on CPU"));
    job_fails(job_argument(attachment_new("attachment", "job", NULL), "--device=3"), 2,
              "no --device 3");
    paced_finish(listener.job, "");
    cr_assert_eq(count_events(listener.job, "refusal"), 3);
}

Test(listener, admits_them_if_the_job_allows_it) {
    struct listener listener = open_listener("cluster.allow_mixed=true");
    cr_assert_str_eq(call_as(listener.place, KEY, "9.9.9+other", "an abacus"), "assign");
    paced_finish(listener.job, "");
}

Test(listener, a_port_that_is_taken_is_a_mistake) {
    struct listener listener = open_listener("");
    job_fails(job_set(paced_job("second", ""), "cluster.listen=%s", listener.place), 2,
              "already in use");
    struct job again = *listener.job;
    again.name = "again";
    job_fails(&again, 2, "another job is running");
    paced_finish(listener.job, "");
}

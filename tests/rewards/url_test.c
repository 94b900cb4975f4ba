// A reward server, played by a thread on the loopback interface.
#include <netinet/in.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/rewards/trial.h"

TestSuite(url, .timeout = 120);

// It gives each request the next of `answers`: "STATUS BODY", "drop" or "hang".
struct server {
    const char *answers[4];
    int socket;
    pthread_t thread;
    char request[4096]; // the last
};

static void *serve(void *argument) {
    struct server *server = argument;
    for (const char **answer = server->answers; *answer; answer++) {
        int client = accept(server->socket, NULL, NULL);
        memset(server->request, 0, sizeof server->request);
        for (ssize_t got = 0, bytes = 1; bytes > 0 && !strstr(server->request, "]}"); got += bytes)
            bytes = read(client, server->request + got, sizeof server->request - 1 - got);
        char byte;
        if (strcmp(*answer, "hang") == 0)
            recv(client, &byte, 1, 0);
        else if (strcmp(*answer, "drop") != 0)
            dprintf(client, "HTTP/1.1 %.3s X\r\nConnection: close\r\n\r\n%s", *answer, *answer + 4);
        close(client);
    }
    close(server->socket);
    return NULL;
}

// Returns once the server has given all its answers.
static const char *ask(struct server *server, double seconds, struct error *error) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t bytes = sizeof address;
    server->socket = socket(AF_INET, SOCK_STREAM, 0);
    cr_assert(bind(server->socket, (struct sockaddr *)&address, bytes) == 0 &&
              listen(server->socket, 8) == 0 &&
              getsockname(server->socket, (struct sockaddr *)&address, &bytes) == 0);
    pthread_create(&server->thread, NULL, serve, server);
    setenv("no_proxy", "127.0.0.1", 1);
    const char *totals =
        trial_totals(formatted("{'url': 'http://127.0.0.1:%d/get_reward', 'timeout_seconds': %g}",
                               ntohs(address.sin_port), seconds),
                     "{'prompt': 'Q', 'completion': 'A', 'row': {'answer': 4}}", 1, error);
    pthread_join(server->thread, NULL);
    return totals;
}

Test(url, speaks_openrlhfs_protocol_and_retries) {
    struct error error;
    struct server server = {.answers = {"503 busy", "drop", "200 {\"rewards\": [0.25]}"}};
    const char *totals;
    assert_ok(totals = ask(&server, 60, &error));
    cr_assert_str_eq(totals, "0.25");
    cr_assert(strstr(server.request, "POST /get_reward "));
    cr_assert_str_eq(strchr(server.request, '{'),
                     "{\"query\":[\"<s>QA</s>\"],\"prompts\":[\"<s>Q\"],\"labels\":[4]}");
    assert_ok(totals = ask(&(struct server){.answers = {"200 {\"rewards\": NaN}"}}, 60, &error));
    cr_assert_str_eq(totals, "nan");
}

Test(url, failures_quote_the_server) {
    struct error error;
    assert_refused(ask(&(struct server){.answers = {"422 no labels"}}, 60, &error),
                   "row 100: the server answered with status 422: no labels");
    assert_refused(ask(&(struct server){.answers = {"200 <html>"}}, 60, &error),
                   "not a reward: <html>");
    assert_refused(ask(&(struct server){.answers = {"200 {\"rewards\": [1, 2]}"}}, 60, &error),
                   "not a reward");
    assert_refused(ask(&(struct server){.answers = {"hang"}}, 1, &error),
                   "gave up after attempt 1");
}

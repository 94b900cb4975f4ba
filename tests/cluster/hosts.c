// Namespaces, by unshare and iproute2.
#include "tests/cluster/hosts.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sched.h>
#include <unistd.h>

#include "tests/jobs/job.h"

static void run(const char *command) {
    cr_assert(system(command) == 0, "%s failed", command); // NOLINT(cert-env33-c): a fixed text
}

static int new_host(void) {
    if (unshare(CLONE_NEWNET) != 0)
        cr_skip_test("network namespaces need root");
    run("ip link set lo up");
    return open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC);
}

void hosts_enter(int host) {
    cr_assert(setns(host, CLONE_NEWNET) == 0);
}

struct hosts hosts_make(void) {
    struct hosts hosts = {.other = new_host()};
    hosts.leader = new_host();
    run(formatted("ip link add cable type veth peer name cable netns /proc/%d/fd/%d", getpid(),
                  hosts.other));
    hosts_enter(hosts.other);
    run("ip address add 10.77.0.2/24 dev cable && ip link set cable up");
    hosts_enter(hosts.leader);
    run("ip address add " LEADER_HOST "/24 dev cable && ip link set cable up");
    return hosts;
}

void hosts_connect(struct hosts hosts, bool connected) {
    hosts_enter(hosts.leader);
    run(connected ? "ip link set cable up" : "ip link set cable down");
    hosts_enter(hosts.other);
    run("ip neighbour flush all");
    hosts_enter(hosts.leader);
}

void set_variables(const char *settings) {
    char *rest = kept(text_copy(settings));
    for (char *value; (value = strsep(&rest, " "));) {
        const char *name = strsep(&value, "=");
        cr_assert(setenv(name, value, 1) == 0);
    }
}

int free_port(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int descriptor = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    cr_assert(bind(descriptor, (struct sockaddr *)&address, sizeof address) == 0);
    cr_assert(getsockname(descriptor, (struct sockaddr *)&address, &(socklen_t){sizeof address}) ==
              0);
    close(descriptor);
    return ntohs(address.sin_port);
}

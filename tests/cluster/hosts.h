// Two hosts for one test: network namespaces of its own, joined by a cable. They end with it.
#pragma once

#include <stdbool.h>

#define LEADER_HOST "10.77.0.1"

struct hosts {
    int leader, other; // descriptors of the namespaces
};

// Leaves the test on the leader's host. Skips it where namespaces may not be made.
struct hosts hosts_make(void);
void hosts_enter(int host); // what the test starts from now on runs there

// Pulls or replaces the cable. Packets are lost with no word to either end.
void hosts_connect(struct hosts hosts, bool connected);

// Sets each variable of "NAME=VALUE NAME=VALUE", as a launcher would.
void set_variables(const char *settings);

// A port that nothing listens at just now.
int free_port(void);

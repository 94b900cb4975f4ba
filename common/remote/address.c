// Parses, resolves and probes TCP addresses.
#include "common/remote/address.h"

#include <errno.h>
#include <netdb.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { PROBE_SECONDS = 2 };

bool address_parse(const char *text, struct address *address, struct error *error) {
    const char *rest = text + (strncasecmp(text, "tcp://", 6) == 0 ? 6 : 0);
    char digits[6] = "";
    int host_end = 0, port_end = 0;
    sscanf(rest, rest[0] == '[' ? "[%255[^]]]%n" : "%255[^]:/ []%n", address->host, &host_end);
    sscanf(rest + host_end, ":%5[0-9]%n", digits, &port_end);
    address->port = port_end ? atoi(digits) : -1;
    if (host_end && !rest[host_end + port_end] && address->port <= UINT16_MAX)
        return true;
    error_set(error, "\"%s\" is not an address", text);
    return error_hint(error, "write tcp://HOST:PORT, such as tcp://10.0.0.1:29400");
}

static struct addrinfo *resolve(const char *host, int port, struct error *error) {
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo *found = NULL;
    int status = getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (status != 0)
        error_set(error, "cannot find the host %s: %s", host, gai_strerror(status));
    return found;
}

static struct endpoint endpoint_of(const struct addrinfo *place) {
    char number[80] = "", port[8] = "";
    getnameinfo(place->ai_addr, place->ai_addrlen, number, sizeof number, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    struct endpoint endpoint;
    snprintf(endpoint.text, sizeof endpoint.text,
             place->ai_family == AF_INET6 ? "tcp://[%s]:%s" : "tcp://%s:%s", number, port);
    return endpoint;
}

static bool is_loopback(const char *host) {
    return strncmp(host, "127.", 4) == 0 || strcmp(host, "::1") == 0 ||
           strcasecmp(host, "localhost") == 0;
}

bool address_to_listen(const struct address *address, struct endpoint *endpoint, bool *loopback,
                       struct error *error) {
    bool everywhere = strcmp(address->host, "*") == 0;
    struct addrinfo *found = resolve(everywhere ? "0.0.0.0" : address->host, address->port, error);
    if (!found)
        return false;
    const struct addrinfo *chosen = found;
    while (chosen && chosen->ai_family != AF_INET)
        chosen = chosen->ai_next;
    *endpoint = endpoint_of(chosen ? chosen : found);
    freeaddrinfo(found);
    *loopback = is_loopback(address->host);
    // On Debian a host's own name stands for 127.0.1.1, which is not where the others will call.
    if (!*loopback && is_loopback(endpoint->text + strlen("tcp://")))
        snprintf(endpoint->text, sizeof endpoint->text, "tcp://0.0.0.0:%d", address->port);
    return true;
}

// Returns errno, or 0.
static int knock(const struct addrinfo *place) {
    int descriptor = socket(place->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (descriptor < 0)
        return errno;
    struct timeval limit = {.tv_sec = PROBE_SECONDS};
    setsockopt(descriptor, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    int status = connect(descriptor, place->ai_addr, place->ai_addrlen) == 0 ? 0 : errno;
    close(descriptor);
    return status == EINPROGRESS ? ETIMEDOUT : status;
}

enum presence address_probe(const struct address *address, struct endpoint *endpoint,
                            struct error *error) {
    struct addrinfo *found = resolve(address->host, address->port, error);
    enum presence presence = UNREACHABLE;
    for (const struct addrinfo *place = found; place && presence != PRESENT;
         place = place->ai_next) {
        int status = knock(place);
        *endpoint = endpoint_of(place);
        if (status == 0) {
            presence = PRESENT;
        } else if (presence == UNREACHABLE) {
            presence = status == ECONNREFUSED ? ABSENT : UNREACHABLE;
            error_set(error, "%s: %s", endpoint->text, strerror(status));
        }
    }
    if (found)
        freeaddrinfo(found);
    return presence;
}

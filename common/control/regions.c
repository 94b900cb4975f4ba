// Creates, hands over and maps the lent regions.
#include "common/control/regions.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

enum grant { NOT_LENT, LENT_TO_READ, LENT_TO_WRITE };

// clang-format off
static const enum grant leases[LENT_REGIONS][2] = {
    //                       generation     training
    [REGION_WEIGHTS]      = {LENT_TO_READ,  LENT_TO_READ},
    [REGION_HOST_WEIGHTS] = {NOT_LENT,      LENT_TO_READ},
    [REGION_GATHER]       = {LENT_TO_READ,  LENT_TO_WRITE},
    [REGION_SCRATCH]      = {LENT_TO_WRITE, LENT_TO_WRITE},
    [REGION_GRADIENTS]    = {LENT_TO_WRITE, LENT_TO_WRITE},
};
// clang-format on

// Mapping takes time in proportion to size, and these two are large and part of every lease. So
// only the pointers to them come and go. No model lives in them, though slots and staging pass
// copies of its units through SCRATCH; each use fills those anew.
static bool stays_mapped(enum region_id region) {
    return region == REGION_SCRATCH || region == REGION_GRADIENTS;
}

static int64_t bytes_before(const struct regions *regions, enum region_id region) {
    int64_t bytes = 0;
    for (enum region_id earlier = 0; earlier < region; earlier++)
        bytes += regions->bytes[earlier];
    return bytes;
}

static bool reserve(struct regions *regions, struct backend *backend, const struct plan *plan,
                    struct error *error) {
    *regions = (struct regions){.backend = backend, .bytes = plan->region_bytes};
    regions->range = backend->reserve(backend, bytes_before(regions, LENT_REGIONS), error);
    return regions->range != NULL;
}

static bool map(struct regions *regions, enum region_id region, enum access access,
                struct error *error) {
    char *address = regions->range + bytes_before(regions, region);
    struct region *handle = regions->handles[region];
    if (handle && !regions->has_mapping[region]) {
        if (!regions->backend->region_map(regions->backend, handle, address, access, error))
            return false;
        regions->has_mapping[region] = true;
    }
    regions->mapped[region] = address;
    return true;
}

static void unmap(struct regions *regions, enum region_id region) {
    if (regions->has_mapping[region])
        regions->backend->region_unmap(regions->backend, regions->handles[region],
                                       regions->range + bytes_before(regions, region));
    regions->has_mapping[region] = false;
}

bool regions_create(struct regions *regions, struct backend *backend, const struct plan *plan,
                    struct error *error) {
    if (!reserve(regions, backend, plan, error))
        return false;
    for (enum region_id region = 0; region < LENT_REGIONS; region++) {
        if (regions->bytes[region]) {
            regions->handles[region] =
                backend->region_create(backend, regions->bytes[region], region_place(region),
                                       &regions->descriptors[regions->descriptor_count], error);
            if (!regions->handles[region])
                return error_context(error, "the %s region", region_name(region));
            regions->descriptor_count++;
        }
        if (!map(regions, region, ACCESS_WRITE, error))
            return false;
    }
    return true;
}

int regions_listen(struct sockaddr_un address, struct error *error) {
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    unlink(address.sun_path); // an earlier incarnation's
    if (listener >= 0 && bind(listener, (struct sockaddr *)&address, sizeof address) == 0 &&
        listen(listener, SOMAXCONN) == 0)
        return listener;
    error_system(error, "cannot listen at %s", address.sun_path);
    if (listener >= 0)
        close(listener);
    return -1;
}

// One byte, with the descriptors attached.
struct parcel {
    char byte;
    struct iovec vector;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(LENT_REGIONS * sizeof(int))];
    struct msghdr header;
};

static void parcel_prepare(struct parcel *parcel, int descriptor_count) {
    *parcel =
        (struct parcel){.vector = {&parcel->byte, 1},
                        .header = {.msg_iov = &parcel->vector,
                                   .msg_iovlen = 1,
                                   .msg_control = parcel->control,
                                   .msg_controllen = CMSG_SPACE(descriptor_count * sizeof(int))}};
}

void regions_serve(const struct regions *regions, int listener) {
    int connection = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (connection < 0)
        return;
    struct parcel parcel;
    parcel_prepare(&parcel, regions->descriptor_count);
    size_t bytes = regions->descriptor_count * sizeof(int);
    struct cmsghdr *rights = (struct cmsghdr *)parcel.control;
    *rights = (struct cmsghdr){CMSG_LEN(bytes), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), regions->descriptors, bytes);
    sendmsg(connection, &parcel.header, MSG_NOSIGNAL); // a borrower that has died needs nothing
    close(connection);
}

static bool receive_descriptors(struct sockaddr_un owner, void (*on_wait)(void *), void *context,
                                int *descriptors, int count, struct error *error) {
    int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct parcel parcel;
    parcel_prepare(&parcel, count);
    bool ok = connection >= 0 && connect(connection, (struct sockaddr *)&owner, sizeof owner) == 0;
    while (ok && poll(&(struct pollfd){connection, POLLIN, 0}, 1, 100) <= 0)
        on_wait(context);
    ok = ok && recvmsg(connection, &parcel.header, MSG_CMSG_CLOEXEC) >= 0;

    const struct cmsghdr *rights = (struct cmsghdr *)parcel.control;
    if (!ok)
        error_system(error, "cannot reach %s", owner.sun_path);
    else if (rights->cmsg_type != SCM_RIGHTS || rights->cmsg_len != CMSG_LEN(count * sizeof(int)))
        ok = error_set(error, "%s did not send its regions", owner.sun_path);
    else
        memcpy(descriptors, CMSG_DATA(rights), count * sizeof(int));
    if (connection >= 0)
        close(connection);
    return ok;
}

bool regions_import(struct regions *regions, struct backend *backend, const struct plan *plan,
                    struct sockaddr_un owner, void (*on_wait)(void *), void *context,
                    struct error *error) {
    int descriptors[LENT_REGIONS] = {0}, count = 0;
    for (enum region_id region = 0; region < LENT_REGIONS; region++)
        count += plan->region_bytes[region] > 0;
    if (!reserve(regions, backend, plan, error) ||
        !receive_descriptors(owner, on_wait, context, descriptors, count, error))
        return false;

    bool ok = true;
    const int *next = descriptors;
    for (enum region_id region = 0; region < LENT_REGIONS; region++) {
        if (!regions->bytes[region])
            continue;
        if (ok)
            regions->handles[region] =
                backend->region_import(backend, regions->bytes[region], *next, error);
        ok = regions->handles[region] != NULL;
        close(*next++);
    }
    return ok;
}

bool regions_take_lease(struct regions *regions, enum purpose purpose, struct error *error) {
    for (enum region_id region = 0; region < LENT_REGIONS; region++) {
        INVARIANT(!regions->mapped[region]);
        enum grant grant = leases[region][purpose];
        if (grant != NOT_LENT &&
            !map(regions, region, grant == LENT_TO_WRITE ? ACCESS_WRITE : ACCESS_READ, error))
            return false;
    }
    return true;
}

bool regions_return_lease(struct regions *regions, struct error *error) {
    if (!regions->backend->finish(regions->backend, error))
        return false;
    for (enum region_id region = 0; region < LENT_REGIONS; region++) {
        if (!stays_mapped(region))
            unmap(regions, region);
        regions->mapped[region] = NULL;
    }
    return true;
}

void regions_close(struct regions *regions) {
    if (!regions->range)
        return;
    for (enum region_id region = 0; region < LENT_REGIONS; region++) {
        unmap(regions, region);
        if (regions->handles[region])
            regions->backend->region_close(regions->backend, regions->handles[region]);
    }
    for (int i = 0; i < regions->descriptor_count; i++)
        close(regions->descriptors[i]);
    regions->backend->unreserve(regions->backend, regions->range,
                                bytes_before(regions, LENT_REGIONS));
    regions->range = NULL;
}

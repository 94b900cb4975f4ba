// A rank's lent regions, as one process sees them. `shardd` creates them and sends their
// descriptors once, over a Unix socket; `gend` and `traind` import them, and map weights only while
// they hold a lease. The addresses never change, so recorded graphs stay valid from cycle to cycle.
#pragma once

#include "common/control/rendezvous.h"
#include "common/job/requests.h"

struct regions {
    struct backend *backend;
    const int64_t *bytes; // the plan's
    char *range;          // reserved for all of them, side by side
    struct region *handles[LENT_REGIONS];
    int descriptors[LENT_REGIONS]; // the owner's, of the regions that are not empty
    int descriptor_count;
    bool has_mapping[LENT_REGIONS];
    // A borrower's are all NULL outside a lease.
    char *mapped[LENT_REGIONS];
};

// The owner's side: creates them all, mapped for writing.
bool regions_create(struct regions *regions, struct backend *backend, const struct plan *plan,
                    struct error *error);
int regions_listen(struct sockaddr_un address, struct error *error); // a descriptor, or -1
void regions_serve(const struct regions *regions, int listener);     // answers one connection

// A borrower's side. `on_wait` is called while the owner has not yet answered.
bool regions_import(struct regions *regions, struct backend *backend, const struct plan *plan,
                    struct sockaddr_un owner, void (*on_wait)(void *), void *context,
                    struct error *error);
// Maps what a lease for this purpose covers. Weights are read-only.
bool regions_take_lease(struct regions *regions, enum purpose purpose, struct error *error);
// Waits for the device, then unmaps every region that can hold weights.
bool regions_return_lease(struct regions *regions, struct error *error);

void regions_close(struct regions *regions);

static inline char *regions_at(const struct regions *regions, struct placement placement) {
    INVARIANT(regions->mapped[placement.region]);
    return regions->mapped[placement.region] + placement.offset;
}

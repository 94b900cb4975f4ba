// A back end: one device's memory, its collectives and the operations that a model is made of.
// There are two, common/cpu/ and cuda/, and nothing above this table knows which one it has.
//
// Calls that return nothing are queued on the device in order. The first of them to fail is
// remembered, and `finish` reports it.
#pragma once

#include <stddef.h>

#include "common/backend/operations.h"
#include "common/base/error.h"

enum device_kind { DEVICE_CPU, DEVICE_CUDA };

// Operations can address both. On a GPU, PLACE_HOST is pinned host memory.
enum place { PLACE_DEVICE, PLACE_HOST };

enum access { ACCESS_READ, ACCESS_WRITE };

// Two queues that run side by side. Operations go to the first, and reductions to the second.
enum lane { LANE_COMPUTE, LANE_TRANSFER, LANE_COUNT };

enum {
    REGION_ALIGNMENT = 2 << 20, // of a region's size and address
    BACKEND_EVENTS = 32,
    MAX_CPU_RANKS = 64,
    GROUP_ID_BYTES = 128
};

// What the ranks of a group need in order to find each other. One makes it, and all are given it.
struct group_id {
    char bytes[GROUP_ID_BYTES];
};

struct backend_options {
    enum device_kind kind;
    enum dtype dtype;
    int device;         // CUDA: the ordinal
    bool shared_device; // CUDA: other ranks of the job use this device too
    bool networked;     // CUDA: other ranks are on other hosts
    bool portable;      // use only the kernels that every supported device runs
    int threads;        // CPU
    // Called about ten times a second while the caller's thread is blocked on the device or on
    // other ranks. May be NULL.
    void (*on_wait)(void *context);
    void *context;
};

struct region; // one allocation, which other processes can map
struct graph;  // a recorded run of operations

struct backend {
    enum device_kind kind;
    enum dtype dtype;
    void (*close)(struct backend *); // frees the group, but no region, graph or memory

    // Waits for both lanes.
    bool (*finish)(struct backend *, struct error *);
    // `await` holds a lane back until the work before the event's latest `record` is done.
    void (*record)(struct backend *, enum lane, int event);
    void (*await)(struct backend *, enum lane, int event);

    // Memory of this process alone. A failure to allocate is reported here, never on first use.
    void *(*allocate)(struct backend *, int64_t bytes, enum place, struct error *);
    void (*deallocate)(struct backend *, void *memory, enum place);
    // Either side may be ordinary host memory. Such a source is read before the call returns; such
    // a destination is complete after `finish`.
    void (*copy)(struct backend *, enum lane, void *to, const void *from, int64_t bytes);
    void (*zero)(struct backend *, void *to, int64_t bytes);
    // Copies to the host and waits for that alone. The one call that another thread may make.
    bool (*download)(struct backend *, void *to, const void *from, int64_t bytes, struct error *);

    // Shared memory. A region is mapped whole, inside a reserved range of addresses, and any access
    // that its mapping does not allow faults. `region_create` also gives a descriptor, which the
    // caller owns and may send to other processes; `region_import` does not consume one.
    void *(*reserve)(struct backend *, int64_t bytes, struct error *);
    void (*unreserve)(struct backend *, void *address, int64_t bytes);
    struct region *(*region_create)(struct backend *, int64_t bytes, enum place, int *descriptor,
                                    struct error *);
    struct region *(*region_import)(struct backend *, int64_t bytes, int descriptor,
                                    struct error *);
    bool (*region_map)(struct backend *, struct region *, void *address, enum access,
                       struct error *);
    void (*region_unmap)(struct backend *, struct region *, void *address); // after `finish`
    void (*region_close)(struct backend *, struct region *);

    // Collectives, over the one group that a back end may join. Every rank makes the same calls,
    // and sums run in an order that is fixed for a given size of group.
    bool (*group_make_id)(struct backend *, struct group_id *, struct error *);
    bool (*group_join)(struct backend *, const struct group_id *, int rank, int ranks,
                       struct error *);
    // whole = every rank's share, in rank order. `share` may be this rank's part of `whole`.
    void (*all_gather)(struct backend *, enum lane, void *whole, const void *share,
                       int64_t share_bytes);
    // Sums `whole` over the ranks, into this rank's part of it. The other parts are spoilt.
    void (*reduce_scatter)(struct backend *, float *whole, int64_t share_count);

    // Graphs; NULL in a back end that has no use for them. Only operations may be recorded, each of
    // which has been run with the same sizes before.
    void (*graph_begin)(struct backend *);
    struct graph *(*graph_end)(struct backend *, struct error *);
    void (*graph_replay)(struct backend *, struct graph *);
    void (*graph_free)(struct backend *, struct graph *);

    void (*add_scaled)(struct backend *, const struct add_scaled *);
    void (*gather_rows)(struct backend *, const struct gather_rows *);
    void (*scatter_rows)(struct backend *, const struct scatter_rows *);
    void (*copy_strided)(struct backend *, const struct copy_strided *);
    void (*norm)(struct backend *, const struct norm *);
    void (*norm_backward)(struct backend *, const struct norm_backward *);
    void (*activate)(struct backend *, const struct activate *);
    void (*activate_backward)(struct backend *, const struct activate_backward *);
    void (*linear)(struct backend *, const struct linear *);
    void (*linear_backward)(struct backend *, const struct linear_backward *);
    void (*quantize)(struct backend *, const struct quantize *);
    void (*dequantize)(struct backend *, const struct dequantize *);
    void (*attention)(struct backend *, const struct attention *);
    void (*attention_decode)(struct backend *, const struct attention *);
    void (*attention_backward)(struct backend *, const struct attention_backward *);
    void (*delta)(struct backend *, const struct delta *);
    void (*delta_decode)(struct backend *, const struct delta *);
    void (*delta_backward)(struct backend *, const struct delta_backward *);
    void (*score_tokens)(struct backend *, const struct score_tokens *);
    void (*score_tokens_backward)(struct backend *, const struct score_tokens_backward *);
    void (*sample_tokens)(struct backend *, const struct sample_tokens *);

    // Mixtures of experts.
    void (*route)(struct backend *, const struct route *);
    void (*route_backward)(struct backend *, const struct route_backward *);
    void (*grouped_linear)(struct backend *, const struct grouped_linear *);
    void (*grouped_linear_backward)(struct backend *, const struct grouped_linear_backward *);
    void (*grouped_activate_backward)(struct backend *, const struct grouped_activate_backward *);
    void (*combine)(struct backend *, const struct combine *);
    void (*combine_backward)(struct backend *, const struct combine_backward *);

    // On flat arrays, whose counts are multiples of 8.
    void (*adamw)(struct backend *, const struct adamw *);
    void (*fill_random)(struct backend *, const struct fill_random *);
    void (*convert)(struct backend *, void *to, enum dtype to_dtype, const void *from,
                    enum dtype from_dtype, int64_t count);
    // to = keep * to + take * from
    void (*blend)(struct backend *, float *to, float keep, const float *from, float take,
                  int64_t count);
    // *total += the sum of the squares, which is finite if all of `values` are
    void (*sum_squares)(struct backend *, double *total, const float *values, int64_t count);
};

// The devices of one kind on this host, and the worst that is true of those that were looked at.
struct device_info {
    int32_t count; // of them all
    bool32 lacks_host_regions;
    int64_t bytes, used_bytes; // of the one with least room; other processes have the used ones
    char name[96];             // of the first. Two with one name compute the same numbers
    char other_name[96];       // of one that differs from it, or empty
    int64_t shm_bytes;         // that are free in /dev/shm
};

void device_info_add(struct device_info *all, const struct device_info *one);

// Which devices to look at. Those past the last are left out.
struct device_range {
    int32_t first, count;
};
#define EVERY_DEVICE ((struct device_range){0, INT32_MAX})

// Looks without creating a GPU context. A host with no GPU gives a count of 0; a GPU that is there
// but cannot be used is an error.
bool backend_probe(enum device_kind kind, struct device_range range, struct device_info *info,
                   struct error *error);

struct backend *backend_open(const struct backend_options *options, struct error *error);

// What each back end provides. The CUDA library exports one, as `baton_cuda`.
struct backend_provider {
    bool (*count_devices)(int *count, struct error *);
    bool (*describe_device)(int device, struct device_info *, struct error *);
    struct backend *(*open)(const struct backend_options *, struct error *);
};

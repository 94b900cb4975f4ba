// The shared memory of fused_hopper.cu, and the warps that move data in and out of it.
//
// A *loader* warp takes items and copies in their keys and values, and then each tile of queries.
// Two warpgroups, the *consumers*, make the terms. Two *writers*, a thread each, take alternate
// terms and add them to `gradient_sums` when their turn has come.
#pragma once

#include "cuda/attention/fused_plan.cuh"
#include "cuda/attention/head_map.cuh"
#include "cuda/attention/prepare.cuh"

constexpr int FUSED_WIDTH = gradient_sums::WIDTH, FUSED_TILE_BYTES = TILE_BYTES<FUSED_WIDTH>;
constexpr int CONSUMER_WARPS = 2 * WARPGROUP / WARP, WRITERS = 2;
constexpr int KEY_TERMS = 4; // of an item: for each tile of keys, and then of values

struct fused_arguments {
    CUtensorMap qkv, dy;
    attention_backward back;
    gradient_sums sums;
    int *turns;      // [heads + 2 * kv_heads, rows]: at a tile's first row, the terms it has had
    unsigned *taken; // items
    int tail_heads;
};

// The barriers of something that is filled and read in turn. `use` counts from 0.
struct handover {
    uint64_t full, empty;

    DEVICE void init(int fillers, int readers) {
        barrier_init(shared_address(&full), fillers);
        barrier_init(shared_address(&empty), readers);
    }
    DEVICE void wait_empty(unsigned use) const {
        barrier_wait(shared_address(&empty), ~use & 1);
    }
    DEVICE void wait_full(unsigned use) const {
        barrier_wait(shared_address(&full), use & 1);
    }
    DEVICE void filled() const {
        barrier_arrive(shared_address(&full));
    }
    DEVICE void emptied() const {
        barrier_arrive(shared_address(&empty));
    }
};

// The pairs of stages, of dS and of terms are used alternately.
struct fused_memory {
    char keys[2][FUSED_TILE_BYTES], values[2][FUSED_TILE_BYTES]; // by consumer
    char queries[2][FUSED_TILE_BYTES], dy[2][FUSED_TILE_BYTES];  // by stage
    char ds[2][2][PANEL_BYTES];                                  // transposed; by consumer last
    float terms[WRITERS][TILE * FUSED_WIDTH];
    float log_sums[2][TILE], deltas[2][TILE];
    fused_item item;
    handover of_item, of_stages[2], of_ds[2], of_terms[WRITERS];

    DEVICE void init() {
        of_item.init(1, CONSUMER_WARPS + WRITERS);
        for (handover &stage : of_stages)
            stage.init(WARP + 1, CONSUMER_WARPS);
        for (handover &pair : of_ds)
            pair.init(CONSUMER_WARPS, CONSUMER_WARPS);
        for (handover &term : of_terms)
            term.init(CONSUMER_WARPS, 1);
    }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Rows past the segment are those of the next. An infinite log sum gives them weights of zero.
DEVICE void load_stage(const fused_arguments &all, fused_memory &shared, int head, int row,
                       int rows, unsigned use) {
    const attention &op = all.back.forward;
    int stage = use % 2;
    const handover &slot = shared.of_stages[stage];
    slot.wait_empty(use / 2);
#pragma unroll
    for (int own = lane_index(); own < TILE; own += WARP)
        if (own < rows) {
            int64_t at = by_head(op, head, row + own);
            async_copy_word(shared_address(shared.log_sums[stage] + own), op.log_sums + at);
            async_copy_word(shared_address(shared.deltas[stage] + own), all.back.scratch + at);
        } else {
            shared.log_sums[stage][own] = INFINITY;
            shared.deltas[stage][own] = 0;
        }
    uint32_t full = shared_address(&slot.full);
    barrier_arrive_after_copies(full);
    __syncwarp();
    if (lane_index() == 0) {
        barrier_expect(full, 2 * FUSED_TILE_BYTES);
        copy_head(shared_address(shared.queries[stage]), all.qkv, {row, qkv_place(op, head)}, full,
                  false);
        copy_head(shared_address(shared.dy[stage]), all.dy, {row, head}, full, false);
    }
}

DEVICE void load_item(const fused_arguments &all, fused_memory &shared, const fused_item &item) {
    const attention &op = all.back.forward;
    shared.item = item;
    if (item.queries == 0) {
        shared.of_item.filled();
        return;
    }
    uint32_t full = shared_address(&shared.of_item.full);
    barrier_expect(full, 4 * FUSED_TILE_BYTES);
    int key_head = qkv_place(op, op.heads + item.head / (op.heads / op.kv_heads));
    for (int tile = 0; tile < 2; tile++) {
        int row = item.key_row + tile * TILE;
        copy_head(shared_address(shared.keys[tile]), all.qkv, {row, key_head}, full, true);
        copy_head(shared_address(shared.values[tile]), all.qkv, {row, key_head + op.kv_heads}, full,
                  true);
    }
}

// A block takes an item only when it is about to start it, and so never waits for a block that the
// device has no room for yet.
DEVICE void run_loader(const fused_arguments &all, fused_memory &shared) {
    item_cursor cursor;
    for (unsigned items = 0, stages = 0;; items++) {
        int number = __shfl_sync(ALL_LANES, lane_index() == 0 ? atomicAdd(all.taken, 1) : 0, 0);
        fused_item item = cursor.find(all.back.forward, all.tail_heads, number);
        shared.of_item.wait_empty(items);
        if (lane_index() == 0)
            load_item(all, shared, item);
        if (item.queries == 0)
            break;
        for (int step = 0; step < item.steps(); step++) {
            int down = item.tile(step) * TILE;
            load_stage(all, shared, item.head, item.query_row + down, item.queries - down,
                       stages++);
        }
    }
    async_commit();
    async_wait<0>();
}

// Where a term goes. It may have no rows.
struct term_target {
    int head, row, rows, turn;
};

DEVICE term_target target_of(const attention &op, const fused_item &item, int term) {
    if (term < item.steps()) {
        int tile = item.tile(term);
        return {item.head, item.query_row + tile * TILE, item.queries - tile * TILE,
                item.query_turn(tile)};
    }
    int half = (term - item.steps()) / 2, tile = (term - item.steps()) % 2;
    return {op.heads + half * op.kv_heads + item.head / (op.heads / op.kv_heads),
            item.key_row + tile * TILE, item.keys - tile * TILE,
            tile ? item.key_turns[1] : item.key_turns[0]};
}

// A tile's first term is stored, so the sums need not start as zeros.
DEVICE void write_term(const fused_arguments &all, term_target target, const float *term,
                       const handover &slot, unsigned use) {
    const attention &op = all.back.forward;
    if (target.rows <= 0) {
        slot.wait_full(use);
        slot.emptied();
        return;
    }
    int *turn = all.turns + by_head(op, target.head, target.row);
    for (int had = 0; had != target.turn;)
        asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(had) : "l"(turn) : "memory");
    asm volatile("fence.proxy.async.global;" ::: "memory");
    slot.wait_full(use);

    float *to = all.sums.at(op, target.head, target.row);
    int bytes = min(target.rows, TILE) * FUSED_WIDTH * sizeof(float);
    if (target.turn == 0)
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to),
                     "r"(shared_address(term)), "r"(bytes)
                     : "memory");
    else
        asm volatile(
            "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
            "r"(shared_address(term)), "r"(bytes)
            : "memory");
    asm volatile("cp.async.bulk.commit_group;\n"
                 "cp.async.bulk.wait_group.read 0;" ::
                     : "memory");
    slot.emptied();
    asm volatile("cp.async.bulk.wait_group 0;\n"
                 "fence.proxy.async.global;\n"
                 "st.release.gpu.global.b32 [%0], %1;" ::"l"(turn),
                 "r"(target.turn + 1)
                 : "memory");
}

DEVICE void run_writer(const fused_arguments &all, fused_memory &shared, int writer) {
    int term = writer; // within the item
    for (unsigned items = 0, use = 0;; items++) {
        shared.of_item.wait_full(items);
        fused_item item = shared.item;
        if (item.queries == 0)
            return;
        shared.of_item.emptied();
        int terms = item.steps() + KEY_TERMS;
        for (; term < terms; term += WRITERS)
            write_term(all, target_of(all.back.forward, item, term), shared.terms[writer],
                       shared.of_terms[writer], use++);
        term -= terms;
    }
}

#endif

// A block of several warpgroups that stays on its multiprocessor for a whole Hopper kernel.
//
// The first warpgroup, the producer, takes items of work in turn and copies their tiles into a ring
// of stages in shared memory. The others consume every stage, each for its own 64 rows. They meet
// only at the ring, so one's products hide another's softmax, and the producer is loading the next
// item while they end the last.
#pragma once

#include "cuda/attention/head_map.cuh"

// A thread's place in the ring. `Note` is what the producer says about a stage, besides its tiles.
template <int CONSUMER_COUNT, int STAGES, typename Note> struct pipeline {
    static constexpr int CONSUMERS = CONSUMER_COUNT, THREADS = (1 + CONSUMERS) * WARPGROUP;
    // Of a thread. The warpgroups divide what the block was launched with.
    static constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 40 : 32;
    static constexpr int CONSUMER_REGISTERS = CONSUMERS == 2 ? 232 : 160;
    static_assert(CONSUMERS == 2 || CONSUMERS == 3);

    struct memory {
        char tiles[STAGES][2][TILE_BYTES<WIDE>];
        Note notes[STAGES];
        uint64_t full[STAGES], empty[STAGES];
        int next_items[2];
    };

    static launch_shape shape(const cuda_context *context, int items, size_t shared_bytes) {
        return {static_cast<unsigned>(smaller(items, context->processors)), THREADS, shared_bytes};
    }

    memory &shared;
    int stage = 0, lap = 0;

    DEVICE uint32_t tile(int nth) const {
        return shared_address(shared.tiles[stage][nth]);
    }
    DEVICE Note &note() const {
        return shared.notes[stage];
    }

    // Calls `produce()` in the first warpgroup, and `consume(its number)` in each of the others.
    template <typename Produce, typename Consume>
    DEVICE void run(Produce produce, Consume consume) const {
        if (threadIdx.x < STAGES) {
            barrier_init(shared_address(shared.full + threadIdx.x), WARPGROUP + 1);
            barrier_init(shared_address(shared.empty + threadIdx.x), CONSUMERS * WARPGROUP / WARP);
        }
        __syncthreads();
        // The shuffle tells the compiler that the whole warp agrees.
        int group = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
        if (group == 0) {
            asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
            produce();
            async_commit();
            async_wait<0>();
        } else {
            asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
            consume(group - 1);
        }
    }

    // Waits for the threads of this warpgroup alone.
    static DEVICE void meet() {
        asm volatile("bar.sync %0, %1;" ::"r"(1 + threadIdx.x / WARPGROUP), "n"(WARPGROUP)
                     : "memory");
    }

    // The producer calls `visit(number)` for this block's share of the items. `taken` is counted
    // up once for each item, and so wraps round to zero.
    template <typename Visit> DEVICE void each_item(int items, unsigned *taken, Visit visit) const {
        for (int number = blockIdx.x, turn = 0; number < items; turn ^= 1) {
            int next = threadIdx.x == 0 ? atomicInc(taken, items - 1) : 0;
            visit(number);
            if (threadIdx.x == 0)
                shared.next_items[turn] = gridDim.x + next;
            meet();
            number = shared.next_items[turn];
        }
    }

    // The producer's threads call `start_copies()`, in which the first may also write the note.
    template <typename Copies> DEVICE void fill(Copies start_copies) {
        fill_stage(0, start_copies);
    }

    // The same, but only the first thread calls it, and it brings that many tiles by `copy_head`.
    template <typename Copies> DEVICE void fill_from_maps(int tiles, Copies start_copies) {
        fill_stage(tiles * TILE_BYTES<WIDE>, [&] {
            if (threadIdx.x == 0)
                start_copies(full());
        });
    }

    // A consumer waits for each stage, as often as it likes, and releases it once it has been read.
    // Before a product reads a stage that came by `fill`, it also needs an `async_proxy_fence`.
    DEVICE void wait() const {
        barrier_wait(full(), lap);
    }

    DEVICE void release() {
        __syncwarp();
        if (lane_index() == 0)
            barrier_arrive(shared_address(shared.empty + stage));
        advance();
    }

    DEVICE void skip(int stages) {
#pragma unroll 1
        for (int i = 0; i < stages; i++) {
            wait();
            release();
        }
    }

  private:
    DEVICE uint32_t full() const {
        return shared_address(shared.full + stage);
    }

    template <typename Copies> DEVICE void fill_stage(int mapped_bytes, Copies start_copies) {
        barrier_wait(shared_address(shared.empty + stage), lap ^ 1);
        start_copies();
        barrier_arrive_after_copies(full());
        if (threadIdx.x == 0)
            barrier_expect(full(), mapped_bytes);
        advance();
    }

    DEVICE void advance() {
        if (++stage == STAGES) {
            stage = 0;
            lap ^= 1;
        }
    }
};

// DeltaNet for decoding, in one kernel. A block adds a token to its chunk, computes the chunk so
// far as training does, and keeps the newest row. It writes the matrix only when the chunk is full.
#include "cuda/delta/layout.cuh"
#include "cuda/table.cuh"

namespace {

template <typename T> struct decode_memory {
    operand matrix[HEAD_SQUARES][TILE_THREADS]; // rounded; each thread reads only its own
    head_tile<T> q, k, v;
    chunk_terms<T> terms;
    lower_triangle lower;
};

// The warps' jobs before the terms are known.
enum { QUERY_KEY_WARP, VALUE_WARP, TERM_WARP };

// Puts the new token's q, k and v in their tiles and in the state, with half a warp for each. Of
// the value heads that share a key head, the first keeps q and k.
template <typename T>
DEVICE void add_token(const delta_launch &call, decode_memory<T> &memory, char *slot, int row,
                      int position, int head) {
    enum { QUERY, KEY, VALUE, IDLE };
    int part = pack_row(), token = position % SIDE;
    int column = pack_column() + (part == QUERY ? call.query_column(head)
                                  : part == KEY ? call.key_column(head)
                                                : call.value_column(head));
    int size = part < VALUE ? call.shape.key_size : call.shape.value_size;
    bool valid = part != IDLE && pack_column() < size;
    uint4 window[DELTA_TAPS];
#pragma unroll
    for (int tap = 0; tap < DELTA_TAPS - 1; tap++) {
        int earlier = position + tap + 1 - DELTA_TAPS;
        window[tap] = bits_load(call.recent_row<T>(slot, earlier) + column, valid && earlier >= 0);
    }
    pack_taps taps = taps_load<T>(call.taps, valid ? column : 0);
    dependency_wait();
    window[DELTA_TAPS - 1] = bits_load(call.projected_row<T>(row) + column, valid);
    uint4 bits = mix<T>(convolve<T>(taps, window), part < VALUE);
    if (part != IDLE)
        (part == QUERY ? memory.q : part == KEY ? memory.k : memory.v).pack_at(token) = bits;
    if (!valid || (part < VALUE && head % call.group))
        return;
    bits_store(call.recent_row<T>(slot, position) + column, window[DELTA_TAPS - 1]);
    if (part != QUERY)
        bits_store(call.kept_row<T>(slot, token, column), bits);
}

template <typename T>
DEVICE token_gates add_gates(const delta_launch &call, char *slot, int row, int token, int head) {
    token_gates *kept = call.kept_gates(slot, head);
    int mine = lane_number() % SIDE;
    token_gates gates = mine < token ? kept[mine] : token_gates{};
    dependency_wait();
    if (mine == token)
        gates = gates_of<T>(call, call.columns, row, head);
    if (lane_number() == token)
        kept[token] = gates;
    return gates;
}

// A block for each value head of each row.
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS, 4)
    decode_kernel(const __grid_constant__ delta_launch call) {
    auto &memory = block_memory<decode_memory<T>>();
    const delta_shape &shape = call.shape;
    int head = blockIdx.x, row = blockIdx.y, warp = warp_number();
    int position = call.positions[row], token = position % SIDE;
    int slot_number = call.states.table[row].own;
    int column = head * shape.value_size + pack_column();
    bool writes_y = pack_row() == 0 && pack_column() < shape.value_size;
    T *y = static_cast<T *>(call.y) + int64_t{row} * call.value_width + column;
    dependency_trigger();
    if (position < 0) {
        dependency_wait();
        if (writes_y)
            bits_store(y, uint4{});
        return;
    }

    char *slot = call.slot_at(slot_number);
    if (pack_row() != token) {
        int stride = call.columns.z - call.columns.keys;
        memory.k.fetch(call.kept_row<T>(slot, 0, call.key_column(head)), stride, token,
                       shape.key_size);
        memory.v.fetch(call.kept_row<T>(slot, 0, call.value_column(head)), stride, token,
                       shape.value_size);
        memory.q.pack_at(pack_row()) = uint4{};
    }
    stored_matrix stored(shape, slot, head, 2);
    bool fresh = position < SIDE; // the matrix is zero, whatever the slot holds
#pragma unroll
    for (int i = 0; i < HEAD_SQUARES; i++) {
        operand &rounded = memory.matrix[i][threadIdx.x];
        if constexpr (is_bf16<T>)
            async_copy(shared_address(&rounded), stored.first + i * WARP,
                       !fresh && i < stored.count);
        else
            rounded = fresh ? operand{} : square_round<T>(stored.load_whole(i));
    }
    async_commit();
    token_gates gates = {};
    if (warp <= VALUE_WARP)
        add_token(call, memory, slot, row, position, head);
    else if (warp == TERM_WARP)
        gates = add_gates<T>(call, slot, row, token, head);
    else
        dependency_wait();
    async_wait<0>();
    __syncthreads();

    if (warp == TERM_WARP)
        terms_compute(memory.terms, memory.lower, memory.q, memory.k, gates);
    matrix_reads reads;
#pragma unroll
    for (int i = 0; i < HEAD_SQUARES; i++)
        reads.add(memory.matrix[i][threadIdx.x], memory.q, memory.k, i);
    uint4 z = bits_load(call.projected_row<T>(row) + call.columns.z + column, writes_y);
    uint4 weights = bits_load(static_cast<const T *>(call.norm) + pack_column(), writes_y);
    __syncthreads();

    square updates = chunk_updates(memory.terms, chunk_errors(memory.terms, memory.v, reads.keys));
    head_tile<T> &outputs = memory.q; // which has been read for the last time
    outputs.store(warp, chunk_outputs(memory.terms, reads.queries, updates, output_scale(shape)));
    __syncthreads();
    if (warp == 0) {
        uint4 bits = gated_norm<T>(call, outputs.pack_at(token), z, weights);
        if (writes_y)
            bits_store(y, bits);
    }
    if (token < SIDE - 1)
        return;

    operand carried = chunk_carried(memory.terms, updates);
    float decay = memory.terms.tokens[SIDE - 1].decay;
    constexpr int AT_ONCE = 4;
#pragma unroll 1
    for (int first = 0; first < HEAD_SQUARES; first += AT_ONCE) {
        square whole[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            whole[i] = fresh ? square{} : stored.load_whole(first + i);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            matrix_advance(whole[i], decay, carried, memory.k, first + i);
            stored.store_whole(first + i, whole[i]);
        }
    }
}

} // namespace

void cuda_delta_decode(backend *base, const struct delta *arguments) {
    cuda_context *context = cuda_of(base);
    delta_launch call(*arguments);
    cuda_launch(context, FOR_DTYPE(context, decode_kernel),
                {dim3(call.shape.value_heads, static_cast<unsigned>(call.rows)), TILE_THREADS,
                 sizeof(decode_memory<bf16>), true},
                call);
}

// product_map: an elementwise formula of a @ b and of other tensors, such as an activation or its
// gradient. The product need not pass through memory, and the formula hides behind the next tile.
//
// Reads   a (rows, inner) by rows; b (inner, columns) by rows or by columns; further operands, each
//         contiguous (rows, columns) or one row of it; all in one half type
// Writes  one or more contiguous (rows, columns) tensors in that type
// Needs   Hopper, and rows aligned to 16 bytes
//
// A block per multiprocessor walks over tiles, with its five warpgroups in a pipeline: one thread
// feeds a ring of stages, two warpgroups multiply and leave the rounded tile in shared memory, and
// two apply the formula to it.
#include "hopper.cuh"
#include "scalar.cuh"

constexpr int TILE_ROWS = 128, TILE_COLUMNS = 256, DEPTH = 64, STAGES = 3;
constexpr int WARPGROUP = 128, TEAM = 2 * WARPGROUP, WARPS = TEAM / 32;
constexpr int BAND = TILE_ROWS / 2, VECTOR = 8, BOX_BYTES = 64 * DEPTH * 2;

struct Args {
  TensorMap a, b;
  Word operands[OPERANDS];  // inputs, then outputs; the first two are unused
  int64 rows, columns, inner;
};

struct Stage {
  Half a[TILE_ROWS][DEPTH];
  Half b[TILE_COLUMNS / 64][64 * DEPTH];  // four boxes
};

struct Shared {
  Stage stages[STAGES];
  Half product[TILE_ROWS][TILE_COLUMNS + VECTOR];  // padded against bank conflicts
  Barrier stage_full[STAGES], stage_free[STAGES], product_full, product_free;
};

struct Tiles {
  int across, count, depth_steps;

  INLINE explicit Tiles(const Args& args)
      : across((int(args.columns) + TILE_COLUMNS - 1) / TILE_COLUMNS),
        count((int(args.rows) + TILE_ROWS - 1) / TILE_ROWS * across),
        depth_steps((int(args.inner) + DEPTH - 1) / DEPTH) {}
  INLINE int top(int tile) const { return tile / across * TILE_ROWS; }
  INLINE int left(int tile) const { return tile % across * TILE_COLUMNS; }
};

#define EACH_TILE(tile, turn) \
  for (int tile = blockIdx.x, turn = 0; tile < tiles.count; tile += gridDim.x, ++turn)

INLINE void feed(Shared& shared, const Args& args, const Tiles& tiles) {
  uint32 filled = 0;
  EACH_TILE(tile, turn)
    for (int step = 0; step < tiles.depth_steps; ++step, ++filled) {
      Stage& stage = shared.stages[filled % STAGES];
      Barrier& full = shared.stage_full[filled % STAGES];
      shared.stage_free[filled % STAGES].wait(filled / STAGES - 1);
      full.arrive_expecting(sizeof(Stage));
      copy_box(stage.a, args.a, tiles.top(tile), step * DEPTH, full);
      EACH(box, TILE_COLUMNS / 64) {
        const int column = tiles.left(tile) + 64 * box, depth = step * DEPTH;
        copy_box(stage.b[box], args.b, B_BY_ROWS ? depth : column, B_BY_ROWS ? column : depth,
                 full);
      }
    }
}

INLINE void multiply(Shared& shared, const Tiles& tiles, int thread) {
  float sums[2][64] = {};  // the left and right halves of a warpgroup's 64 rows
  const int first_row = __shfl_sync(~0u, thread / WARPGROUP * 64, 0);
  uint32 used = 0;
  EACH_TILE(tile, turn) {
    for (int step = 0; step < tiles.depth_steps; ++step, ++used) {
      const Stage& stage = shared.stages[used % STAGES];
      shared.stage_full[used % STAGES].wait(used / STAGES);
      const uint64 a = operand_at(stage.a[first_row], 0), b = operand_at(stage.b, BOX_BYTES);
      open_products();
      EACH(part, DEPTH / 16)
        EACH(side, 2) {
          const int a_bytes = 32 * part,
                    b_bytes = 2 * side * BOX_BYTES + (B_BY_ROWS ? 64 : 1) * a_bytes;
          start_product<Half, B_BY_ROWS>(sums[side], a + a_bytes / 16, b + b_bytes / 16,
                                         step > 0 || part > 0);
        }
      finish_products(sums);  // meanwhile the other warpgroup keeps the tensor cores busy
      if (thread % 32 == 0) shared.stage_free[used % STAGES].arrive();
    }
    shared.product_free.wait(turn - 1);
    EACH(square, TILE_COLUMNS / 16) {
      uint32 quarters[4];
      const float* eight = &sums[square / 8][square % 8 * 8];
      EACH(i, 4) quarters[i] = pack_pair<Half>(eight[2 * i], eight[2 * i + 1]);
      store_tiles(
          &shared.product[thread / 32 * 16 + thread % 16][16 * square + thread % 32 / 16 * 8],
          quarters);
    }
    shared.product_full.arrive();
  }
}

INLINE Half* address_of(const Args& args, int operand, int row, int column) {
  const int64 row_start = MATRICES >> operand & 1 ? row * args.columns : 0;
  return static_cast<Half*>(args.operands[operand].pointer) + row_start + column;
}

// Have the L2 cache fetch what the formula will read in one band of a tile, a line per thread.
INLINE void prefetch_band(const Args& args, const Tiles& tiles, int tile, int band, int thread) {
  const int row = tiles.top(tile) + band * BAND + thread / 4;
  const int column = tiles.left(tile) + thread % 4 * 64;
  if (row >= args.rows || column >= args.columns) return;
  EACH(operand, INPUTS) {
    if (MATRICES >> operand & 1) prefetch(address_of(args, operand, row, column));
  }
}

// AT_ONCE rows, a team's worth of warps apart, are taken together so that their loads overlap.
INLINE void apply_to_rows(const Shared& shared, const Args& args, int top, int left, int first,
                          int height) {
  const int across = threadIdx.x % 32 * VECTOR, column = left + across;
  if (column >= args.columns) return;
  Pack<Half, VECTOR> loaded[AT_ONCE][INPUTS];
  EACH(i, AT_ONCE) {
    const int down = minimum(first + i * WARPS, height - 1);
    loaded[i][0] = load<Half, VECTOR>(&shared.product[down][across]);
    EACH(operand, INPUTS) {
      if (TENSORS >> operand & 1)
        loaded[i][operand] = load<Half, VECTOR>(address_of(args, operand, top + down, column));
    }
  }
  EACH(i, AT_ONCE) {
    const int down = first + i * WARPS;
    Pack<float, VECTOR> results[OPERANDS];
    EACH(lane, VECTOR) {
      STEPS
    }
    EACH(operand, OPERANDS) {
      if (operand >= INPUTS && down < height)
        store(address_of(args, operand, top + down, column), results[operand]);
    }
  }
}

// Prefetching runs one band ahead: these threads have too few registers to hide memory's latency.
INLINE void apply_formula(Shared& shared, const Args& args, const Tiles& tiles, int thread) {
  prefetch_band(args, tiles, blockIdx.x, 0, thread);
  EACH_TILE(tile, turn) {
    const int top = tiles.top(tile), height = minimum(TILE_ROWS, int(args.rows) - top);
    prefetch_band(args, tiles, tile, 1, thread);
    shared.product_full.wait(turn);
#pragma unroll 1
    for (int first = thread / 32; first < height; first += AT_ONCE * WARPS) {
      if (first == BAND + thread / 32) prefetch_band(args, tiles, tile + gridDim.x, 0, thread);
      apply_to_rows(shared, args, top, tiles.left(tile), first, height);
    }
    shared.product_free.arrive();
  }
}

KERNEL(THREADS, 1) {
  // The copy engine's swizzle repeats every 1024 bytes.
  char* bytes = static_cast<char*>(dynamic_shared());
  Shared& shared = *reinterpret_cast<Shared*>(bytes + (-shared_address(bytes) & 1023));
  if (threadIdx.x == 0) {
    EACH(stage, STAGES) {
      shared.stage_full[stage].init(1);
      shared.stage_free[stage].init(WARPS);
    }
    shared.product_full.init(TEAM);
    shared.product_free.init(TEAM);
    show_barriers_to_copy_engine();
  }
  __syncthreads();

  // Every thread starts with 96 registers, and these counts add up to no more.
  const int team = __shfl_sync(~0u, threadIdx.x / TEAM, 0);
  if (team == 0) {
    raise_registers<160>();
    multiply(shared, Tiles(args), threadIdx.x);
  } else if (team == 1) {
    lower_registers<64>();
    apply_formula(shared, args, Tiles(args), threadIdx.x - TEAM);
  } else {
    lower_registers<32>();
    if (threadIdx.x == 2 * TEAM) feed(shared, args, Tiles(args));
  }
}

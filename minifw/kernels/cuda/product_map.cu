// product_map: an elementwise formula of a @ b and of other tensors, such as an activation or its
// gradient. The product need not pass through memory, and the formula hides behind the next tile.
//
// Reads   a (rows, inner) by rows; b (inner, columns) by rows or by columns; further operands, each
//         contiguous (rows, columns) or one row of it; all in one half type
// Writes  one or more contiguous (rows, columns) tensors in that type; for operand SUMMED, only
//         column sums in float32, a row per warp and row of tiles, which finish_sums then adds up
//         An output may be exactly one of the further operands. The rows of the HALVES, which are
//         halves of wider matrices, lie twice as far apart.
// Needs   Hopper, and rows aligned to 16 bytes
//
// A block per multiprocessor walks over tiles, with its five warpgroups in a pipeline: one thread
// feeds a ring of stages, two warpgroups multiply and leave the rounded tile in shared memory, and
// two apply the formula to it. With a TWIN of b, as in a gated MLP, the right half of a tile is
// a @ twin for the same columns, and the formula's second input.
#include "scalar.cuh"
#include "wgmma.cuh"

constexpr int TILE_ROWS = 128, TILE_COLUMNS = 256, DEPTH = 64, STAGES = 3;
constexpr int WARPGROUP = 128, TEAM = 2 * WARPGROUP, WARPS = TEAM / 32;
constexpr int BAND = TILE_ROWS / 2, VECTOR = 8, BOX_BYTES = 64 * DEPTH * 2;
constexpr int OUT_COLUMNS = TILE_COLUMNS / (1 + TWIN);
constexpr int ACROSS = OUT_COLUMNS / VECTOR, DOWN = TEAM / ACROSS;  // the formula's threads

struct Args {
  TensorMap a, b, twin;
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
  Barrier stage_full[STAGES], stage_free[STAGES], band_full[2], band_free[2];
};

struct Tiles {
  int across, count, depth_steps;

  INLINE explicit Tiles(const Args& args)
      : across((int(args.columns) + OUT_COLUMNS - 1) / OUT_COLUMNS),
        count((int(args.rows) + TILE_ROWS - 1) / TILE_ROWS * across),
        depth_steps((int(args.inner) + DEPTH - 1) / DEPTH) {}
  INLINE int top(int tile) const { return tile / across * TILE_ROWS; }
  INLINE int left(int tile) const { return tile % across * OUT_COLUMNS; }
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
        const int column = tiles.left(tile) + 64 * box % OUT_COLUMNS, depth = step * DEPTH;
        copy_box(stage.b[box], 64 * box < OUT_COLUMNS ? args.b : args.twin,
                 B_BY_ROWS ? depth : column, B_BY_ROWS ? column : depth, full);
      }
    }
}

INLINE void multiply(Shared& shared, const Tiles& tiles, int thread) {
  float sums[2][64] = {};  // the left and right halves of a warpgroup's band
  const int band = __shfl_sync(~0u, thread / WARPGROUP, 0);
  uint32 used = 0;
  EACH_TILE(tile, turn) {
    for (int step = 0; step < tiles.depth_steps; ++step, ++used) {
      const Stage& stage = shared.stages[used % STAGES];
      shared.stage_full[used % STAGES].wait(used / STAGES);
      const uint64 a = operand_at(stage.a[band * BAND], 0), b = operand_at(stage.b, BOX_BYTES);
      open_batch();
      EACH(part, DEPTH / 16)
        EACH(side, 2) {
          const int a_bytes = 32 * part,
                    b_bytes = 2 * side * BOX_BYTES + (B_BY_ROWS ? 64 : 1) * a_bytes;
          start_product<Half, B_BY_ROWS>(sums[side], a + a_bytes / 16, b + b_bytes / 16,
                                         step > 0 || part > 0);
        }
      close_batch();
      finish_batches<0>(sums[0], sums[1]);  // meanwhile the other band keeps the tensor cores busy
      if (thread % 32 == 0) shared.stage_free[used % STAGES].arrive();
    }
    shared.band_free[band].wait(turn - 1);
    EACH(square, TILE_COLUMNS / 16) {
      uint32 quarters[4];
      const float* eight = &sums[square / 8][square % 8 * 8];
      EACH(i, 4) quarters[i] = pack_pair<Half>(eight[2 * i], eight[2 * i + 1]);
      store_tiles(
          &shared.product[thread / 32 * 16 + thread % 16][16 * square + thread % 32 / 16 * 8],
          quarters);
    }
    shared.band_full[band].arrive();
  }
}

// Whole words: as halves, they would be taken apart, and so waited for, right after their load.
using Eight = Pack<uint32, VECTOR / 2>;

INLINE float value_of(const Eight& eight, int lane) {
  const uint32 word = eight[lane / 2];
  if constexpr (same<Half, bfloat16>)
    return __uint_as_float(lane % 2 ? word & ~0xffffu : word << 16);
  else return widen(Half{uint16(word >> lane % 2 * 16)});
}

// A thread's eight columns of a tile, in every DOWN-th row.
struct Strip {
  const Args& args;
  int64 start;  // of its first row, in a contiguous matrix
  int column, count;

  INLINE Strip(const Args& args, const Tiles& tiles, int tile, int thread) : args(args) {
    const int row = tiles.top(tile) + thread / ACROSS;
    column = tiles.left(tile) + thread % ACROSS * VECTOR;
    start = row * args.columns + column;
    count = column < args.columns ? (int(args.rows) - row + DOWN - 1) / DOWN : 0;
    count = minimum(count, TILE_ROWS / DOWN);
  }
  INLINE Half* at(int operand, int i) const {
    int64 offset = VECTORS >> operand & 1 ? column : start + i * DOWN * args.columns;
    if (HALVES >> operand & 1) offset = 2 * offset - column;
    return static_cast<Half*>(args.operands[operand].pointer) + offset;
  }
  template <int WHICH> INLINE void read(Eight (&row)[INPUTS], int i) const {
    EACH(operand, INPUTS) {
      if (WHICH >> operand & 1 && i < count)
        row[operand] = *reinterpret_cast<Eight*>(at(operand, i));
    }
  }
};

// Have the L2 cache fetch what the formula will read in one band of a tile, a line per thread.
INLINE void prefetch_band(const Args& args, const Tiles& tiles, int tile, int band, int thread) {
  const int row = tiles.top(tile) + band * BAND + thread / 4;
  const int column = tiles.left(tile) + thread % 4 * 64;
  if (row >= args.rows || column >= args.columns || thread % 4 * 64 >= OUT_COLUMNS) return;
  EACH(operand, INPUTS) {
    const int64 offset = (row * args.columns << (HALVES >> operand & 1)) + column;
    if (MATRICES >> operand & 1)
      prefetch(static_cast<Half*>(args.operands[operand].pointer) + offset);
  }
}

// Loads run AHEAD rows in front of their use: these few threads could not hide them otherwise.
INLINE void apply_formula(Shared& shared, const Args& args, const Tiles& tiles, int thread) {
  constexpr int BAND_STEPS = BAND / DOWN;
  EACH_TILE(tile, turn) {
    const Strip strip(args, tiles, tile, thread);
    Eight vectors[INPUTS], ahead[AHEAD][INPUTS];
    Pack<float, VECTOR> sums = {};
    strip.read<VECTORS>(vectors, 0);
    EACH(i, AHEAD) strip.read<MATRICES>(ahead[i], i);
#pragma unroll 1
    for (int first = 0; first < 2 * BAND_STEPS; first += AHEAD) {
      const int band = first / BAND_STEPS;
      if (first % BAND_STEPS == 0) {
        prefetch_band(args, tiles, tile + band * gridDim.x, 1 - band, thread);
        shared.band_full[band].wait(turn);
      }
      EACH(i, AHEAD) {
        const Half* row = shared.product[(first + i) * DOWN + thread / ACROSS];
        Eight loaded[INPUTS];
        EACH(operand, INPUTS)
          loaded[operand] = (VECTORS >> operand & 1 ? vectors : ahead[i])[operand];
        EACH(side, 1 + TWIN)
          loaded[side] = reinterpret_cast<const Eight*>(row)[side * ACROSS + thread % ACROSS];
        Pack<float, VECTOR> results[OPERANDS];
        EACH(lane, VECTOR) {
          STEPS
        }
        strip.read<MATRICES>(ahead[i], first + i + AHEAD);
        if (first + i < strip.count) {
          EACH(operand, OPERANDS) {
            if (operand >= INPUTS && operand != SUMMED)
              store(strip.at(operand, first + i), results[operand]);
          }
          if (SUMMED)
            EACH(lane, VECTOR) sums[lane] += results[SUMMED][lane];
        }
      }
      if ((first + AHEAD) % BAND_STEPS == 0) shared.band_free[band].arrive();
    }
    const int64 part = tiles.top(tile) / TILE_ROWS * DOWN + thread / ACROSS;
    float* partial_sums = static_cast<float*>(args.operands[SUMMED].pointer) + part * args.columns;
    if (SUMMED && strip.column < args.columns) store(partial_sums + strip.column, sums);
  }
}

KERNEL(THREADS, 1) {
  Shared& shared = aligned_shared<Shared>();
  if (threadIdx.x == 0) {
    EACH(stage, STAGES) {
      shared.stage_full[stage].init(1);
      shared.stage_free[stage].init(WARPS);
    }
    EACH(band, 2) {
      shared.band_full[band].init(WARPGROUP);
      shared.band_free[band].init(TEAM);
    }
    hand_to_copy_engine();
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

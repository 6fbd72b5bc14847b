// pieces: many strided copies in one launch, to join tensors or to split one.
//
// Reads   a source per piece, with any strides
// Writes  a target per piece, with any strides; no target overlaps anything else
//
// The pieces travel in the kernel's arguments, so nothing is uploaded and a graph can replay it.
// A block takes one TILE of one piece, in packs of VECTOR elements. Without TRANSPOSES, that is a
// run of packs. With it, the source is dense along the second last dimension and the target along
// the last, and the tile is a rectangle of those two that turns in shared memory: both coalesce.
#include "strided.cuh"

struct Piece {
  int64 first_block;   // ascending; an unused piece holds the number of blocks
  int64 count;         // of packs
  int64 column_shift;  // a tile has 1 << column_shift columns
  Strides<2, RANK> strides;
};

struct Args {
  T* addresses[CAPACITY][2];  // source, target
  Piece pieces[CAPACITY];
};

constexpr int TURNS = TILE / THREADS;

INLINE void copy_run(const Piece& piece, Index tile, const T* source, T* target) {
  Pack<T, VECTOR> held[TURNS];
  Index offsets[TURNS][2];
  const Index first = tile * TILE + threadIdx.x;
  EACH(turn, TURNS)
    if (first + turn * THREADS < Index(piece.count)) {
      piece.strides.locate(first + turn * THREADS, offsets[turn]);
      held[turn] = load<T, VECTOR>(source + offsets[turn][0]);
    }
  EACH(turn, TURNS)
    if (first + turn * THREADS < Index(piece.count)) store(target + offsets[turn][1], held[turn]);
}

// Spreads a column over the banks, and also every fourth or eighth element of one.
constexpr uint32 padded(uint32 place) { return place + place / 32 + place / 256; }

INLINE void copy_rectangle(const Piece& piece, Index tile, const T* source, T* target) {
  __shared__ T turning[padded(TILE * VECTOR)];
  constexpr int ROW = RANK - 2, COLUMN = RANK - 1;
  const auto& steps = piece.strides.steps;
  const int column_shift = piece.column_shift, row_shift = AREA_SHIFT - column_shift;
  const Index rows = piece.strides.sizes[ROW], columns = piece.strides.sizes[COLUMN];
  const Index down = ((rows - 1) >> row_shift) + 1, across = ((columns - 1) >> column_shift) + 1;
  const Index left = tile % across << column_shift, top = tile / across % down << row_shift;
  Index corner[2];
  piece.strides.locate((tile / across / down * rows + top) * columns + left, corner);
  const auto offset = [&](int side, int row, int column) {
    return corner[side] + row * Index(steps[side][ROW]) + column * Index(steps[side][COLUMN]);
  };

  Pack<T, VECTOR> held[TURNS] = {};  // all loads are in flight before the first is waited for
  EACH(turn, TURNS) {
    const int place = (turn * THREADS + threadIdx.x) * VECTOR;
    const int row = place & ((1 << row_shift) - 1), column = place >> row_shift;
    if (top + row < rows && left + column < columns)
      held[turn] = load<T, VECTOR>(source + offset(0, row, column));
  }
  EACH(turn, TURNS) {
    const int place = (turn * THREADS + threadIdx.x) * VECTOR;
    const int row = place & ((1 << row_shift) - 1), column = place >> row_shift;
    EACH(i, VECTOR) turning[padded(((row + i) << column_shift) + column)] = held[turn][i];
  }
  __syncthreads();
  EACH(turn, TURNS) {
    const int place = (turn * THREADS + threadIdx.x) * VECTOR;
    const int row = place >> column_shift, column = place & ((1 << column_shift) - 1);
    EACH(i, VECTOR) held[turn][i] = turning[padded(place) + i];
    if (top + row < rows && left + column < columns)
      store(target + offset(1, row, column), held[turn]);
  }
}

KERNEL(THREADS) {
  int own = 0;
  EACH(i, CAPACITY - 1) own += args.pieces[i + 1].first_block <= blockIdx.x;
  const Piece& piece = args.pieces[own];
  const Index tile = blockIdx.x - piece.first_block;
  if constexpr (TRANSPOSES)
    copy_rectangle(piece, tile, args.addresses[own][0], args.addresses[own][1]);
  else copy_run(piece, tile, args.addresses[own][0], args.addresses[own][1]);
}

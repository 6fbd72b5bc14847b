// sort_tiles: sort each span of a row in shared memory. A tile holds one span of a long row, or
// several short rows, each padded to a span. See sort.cuh.
#include "sort.cuh"

struct Args {
  const T* x;
  Runs out;
  int64 rows, size, span_bits, spans_per_row, descending;
};

// NaN is the largest key, and the two zeros are one key.
template <class Number> INLINE uint64 key_of(Number x) {
  constexpr uint64 SIGN = 1ull << (WIDE_KEYS ? 63 : 31);
  if constexpr (is_float<Number>) {
    uint64 bits;
    if constexpr (WIDE_KEYS) bits = __double_as_longlong(x);
    else bits = __float_as_uint(x);
    return x != x ? ~0ull : x < 0 ? ~bits : bits | SIGN;
  } else {
    return uint64(int64(x)) ^ SIGN;
  }
}

struct Position {
  int64 row, span, place;
  int rank;  // within the span
};

INLINE Position position_of(const Args& args, int slot) {
  const int rank = slot & ((1 << args.span_bits) - 1);
  if (args.spans_per_row == 1)
    return {(own_block() * TILE + slot) >> args.span_bits, 0, rank, rank};
  const uint32 block = own_block(), spans = args.spans_per_row;
  return {block / spans, block % spans, int64(block % spans) * TILE + rank, rank};
}

KERNEL(THREADS) {
  __shared__ Tile tile;
  Item own[ITEMS];
  EACH(i, ITEMS) {
    const Position at = position_of(args, i * THREADS + threadIdx.x);
    const bool is_real = at.row < args.rows && at.place < args.size;
    const uint64 key = key_of(widen(is_real ? args.x[at.row * args.size + at.place] : T{}));
    own[i] = is_real ? Item::of(args.descending ? ~key : key, at.place) : last_item();
  }
  EACH(i, ITEMS) tile[i * THREADS + threadIdx.x] = own[i];
  __syncthreads();

  const int first = threadIdx.x * ITEMS;
  EACH(i, ITEMS) own[i] = tile[first + i];
  EACH(round, ITEMS) {  // odd-even transposition
    EACH(i, ITEMS - 1) {
      if (i % 2 != round % 2) continue;
      const Item a = own[i], b = own[i + 1];
      own[i] = a < b ? a : b, own[i + 1] = a < b ? b : a;
    }
  }
  tile.refill(own);
  for (int width = ITEMS; width < 1 << args.span_bits; width *= 2) {
    const int begin = first & -(2 * width);
    tile.merge(begin, begin + width, begin + 2 * width, first - begin, own);
    tile.refill(own);
  }

  EACH(i, ITEMS) {
    const int slot = i * THREADS + threadIdx.x;
    const Position at = position_of(args, slot);
    if (at.row < args.rows && at.place < args.size && at.rank < args.out.length)
      args.out.put(at.row, at.span, at.rank, tile[slot]);
  }
}

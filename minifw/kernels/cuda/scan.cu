// scan: running sums along the middle dimension of a contiguous (outer, size, inner) tensor.
//
// WIDTH threads, a warp or just one, walk a chunk of one line. A line of several chunks takes two
// launches: without `out`, one writes each chunk's total; once those are scanned, another starts
// each chunk from the total before it. Sums are 64 bits wide, and their order is fixed.
struct Args {
  const T* x;
  T* out;
  Sum* totals;  // (outer, chunks, inner), or null for a single chunk
  int64 walks, size, inner, chunks, chunk_size, backwards;
};

INLINE Sum from_lane(Sum value, int lane) {
  return WIDTH == 1 ? value : __shfl_sync(~0u, value, lane);
}

INLINE Sum scan_across_lanes(Sum value, int lane) {
  EACH(step, WIDTH == 1 ? 0 : 5) {
    const Sum earlier = from_lane(value, (lane - (1 << step)) & 31);
    if (lane >= 1 << step) value += earlier;
  }
  return value;
}

KERNEL(THREADS) {
  const int64 walk = global_thread() / WIDTH;
  if (walk >= args.walks) return;
  const int lane = threadIdx.x % WIDTH;
  const int64 outer = walk / args.inner / args.chunks, chunk = walk / args.inner % args.chunks;
  const int64 step = args.backwards ? -args.inner : args.inner;
  const int64 origin =
      (outer * args.size + (args.backwards ? args.size - 1 : 0)) * args.inner + walk % args.inner;
  const int64 begin = chunk * args.chunk_size;
  const int64 end = begin + args.chunk_size < args.size ? begin + args.chunk_size : args.size;

  Sum carried = args.out && chunk ? args.totals[walk - args.inner] : 0;
  for (int64 first = begin; first < end; first += ITEMS * WIDTH) {
    T terms[ITEMS];  // all are loaded before any is needed
    EACH(i, ITEMS) {
      const int64 place = first + i * WIDTH + lane;
      terms[i] = place < end ? args.x[origin + place * step] : T{};
    }
    EACH(i, ITEMS) {
      const int64 place = first + i * WIDTH + lane;
      if (!args.out) {
        carried += widen(terms[i]);
      } else if (first + i * WIDTH < end) {
        const Sum within = scan_across_lanes(widen(terms[i]), lane);
        if (place < end) args.out[origin + place * step] = convert<T>(carried + within);
        carried += from_lane(within, WIDTH - 1);
      }
    }
  }
  if (args.out) return;
  carried = scan_across_lanes(carried, lane);
  if (lane == WIDTH - 1) args.totals[walk] = carried;
}

// bucket_sort: the stable order of evenly spread 63-bit keys, in linear time.
//
// A key's top bits name its bucket, which holds about two. The stages clear the buckets' counts,
// count, and after a scan place the items in any order, and then rank those of each bucket.
enum class Stage { clear, count, place, rank };

struct Args {
  const uint64* keys;
  int64* order;
  uint64* items;  // a key's next 32 bits, and then its position
  int32* bounds;  // of each bucket: its count, then its end, and after `place` its start
  int64 size, buckets, shift;
};

INLINE bool precedes(const Args& args, uint64 item, uint64 other) {
  if (item >> 32 != other >> 32 || item == other) return item < other;
  const uint64 key = args.keys[uint32(item)], other_key = args.keys[uint32(other)];
  return key == other_key ? item < other : key < other_key;
}

KERNEL(THREADS) {
  constexpr Stage NOW = Stage::STAGE;
  const int64 i = global_thread();
  if (i >= (NOW == Stage::clear || NOW == Stage::rank ? args.buckets : args.size)) return;
  if constexpr (NOW == Stage::clear) {
    args.bounds[i] = 0;
  } else if constexpr (NOW == Stage::count) {
    atomicAdd(args.bounds + (args.keys[i] >> args.shift), 1);
  } else if constexpr (NOW == Stage::place) {
    const uint64 key = args.keys[i];
    const int32 slot = atomicAdd(args.bounds + (key >> args.shift), -1) - 1;
    args.items[slot] = key >> (args.shift - 32) << 32 | i;
  } else {
    const int32 begin = args.bounds[i], end = i + 1 < args.buckets ? args.bounds[i + 1] : args.size;
    for (int32 slot = begin; slot < end; ++slot) {
      const uint64 item = args.items[slot];
      int32 position = begin;
      for (int32 other = begin; other < end; ++other)
        position += precedes(args, args.items[other], item);
      args.order[position] = uint32(item);
    }
  }
}

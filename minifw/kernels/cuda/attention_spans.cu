// attention_spans: for packed sequences, the keys of each query and the queries of each key.
//
// Reads   the queries' and the keys' offsets (sequences + 1), any stride
// Writes  spans (queries + keys, 2): a first position, and the one past the last
//
// Offsets that do not rise from 0 to the total raise the flag. Spans stay in range even then.
#include "scalar.cuh"

template <class T> struct Offsets {
  const T* start;
  int64 stride, total;

  INLINE int64 operator[](int64 i) const {
    return minimum(maximum<int64>(start[i * stride], 0), total);
  }

  INLINE void check(int64 i, int64 sequences, const IndexCheck& check) const {
    const int64 offset = start[i * stride], least = i == 0 ? 0 : start[(i - 1) * stride];
    const bool misplaced = offset < least || offset > total || (i == 0 && offset != 0) ||
                           (i == sequences && offset != total);
    if (misplaced && atomicCAS(reinterpret_cast<uint64*>(check.flag), 0, check.caller) == 0) {
      check.flag[1] = offset;
      check.flag[2] = total;
    }
  }

  INLINE int64 sequence_at(int64 position, int64 sequences) const {
    int64 low = 0;
    for (int64 high = sequences; high - low > 1;) {
      const int64 middle = (low + high) / 2;
      ((*this)[middle] <= position ? low : high) = middle;
    }
    return low;
  }
};

struct Args {
  Offsets<QueryOffset> queries;
  Offsets<KeyOffset> keys;
  Pack<int32, 2>* spans;
  int64 sequences;
  IndexCheck check;
};

KERNEL(THREADS) {
  const int64 i = global_thread(), key = i - args.queries.total;
  if (i <= args.sequences) {
    args.queries.check(i, args.sequences, args.check);
    args.keys.check(i, args.sequences, args.check);
  }
  if (args.sequences == 0 || key >= args.keys.total) {
    if (key < args.keys.total) args.spans[i] = {};
  } else if (key < 0) {
    const int64 sequence = args.queries.sequence_at(i, args.sequences);
    const int64 first = args.keys[sequence], end = args.keys[sequence + 1];
    const int64 past = maximum<int64>(first + i - args.queries[sequence] + 1, 0);
    args.spans[i] = {{int32(first), int32(CAUSAL ? minimum(end, past) : end)}};
  } else {
    const int64 sequence = args.keys.sequence_at(key, args.sequences);
    const int64 first = args.queries[sequence], end = args.queries[sequence + 1];
    const int64 same_place = maximum<int64>(first + key - args.keys[sequence], 0);
    args.spans[i] = {{int32(CAUSAL ? minimum(end, same_place) : first), int32(end)}};
  }
}

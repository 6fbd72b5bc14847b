// Which keys a query sees: those that causality, its packed sequence and the mask all allow.
//
// A mask is first summed up by attention_summary.cu, in a word per tile and a byte per warp. So a
// kernel skips what is wholly hidden, and reads the mask only where it is mixed.
#pragma once
#include "attention.cuh"

constexpr uint32 VISIBLE = 1, MIXED = 4;  // of the first group; the second's are one bit higher
constexpr uint32 ALL_VISIBLE = TILE == 64 ? 0x03030303 : 0x0101;

struct alignas(8) Span {
  int first, end;
};

struct Masks {
  const Mask* start;
  int64 batch_stride, head_stride, query_stride, key_stride;
  uint32* summaries;
  int64 summary_batch_stride, summary_head_stride, summary_tile_stride;
  const Span* spans;  // of packed sequences: each query's keys, then each key's queries
};

// What one head sees. `query` and `key` are where a tile starts, and `top` a group within it.
struct Sight {
  const Masks& masks;
  const int queries, keys;
  const Mask* mask;
  uint32* summaries;

  INLINE Sight(const Masks& masks, const Problem& problem, uint32 head)
      : masks(masks), queries(problem.queries), keys(problem.keys) {
    const uint32 batch = head / uint32(problem.heads), member = head % uint32(problem.heads);
    mask = masks.start + batch * masks.batch_stride + member * masks.head_stride;
    summaries =
        masks.summaries + batch * masks.summary_batch_stride + member * masks.summary_head_stride;
  }

  // The keys that a tile of queries may see, and the reverse. They start where a tile does.
  INLINE Span keys_of(int query) const {
    return PACKED ? covering(masks.spans, query, queries)
                  : Span{0, CAUSAL ? minimum(keys, query + TILE) : keys};
  }
  INLINE Span queries_of(int key) const {
    return PACKED ? covering(masks.spans + queries, key, keys) : Span{CAUSAL ? key : 0, queries};
  }
  static INLINE Span covering(const Span* spans, int first, int length) {
    return {spans[first].first / TILE * TILE, spans[minimum(first + TILE, length) - 1].end};
  }

  INLINE uint32* summary_at(int query, int key) const {
    return summaries +
           (uint32(query) / TILE * uint32(masks.summary_tile_stride) + uint32(key) / TILE);
  }
  INLINE uint32 summary(int query, int key) const {
    return present<Mask> ? *summary_at(query, key) : ALL_VISIBLE;
  }
  INLINE bool sees(int query, int key) const { return summary(query, key) & ALL_VISIBLE; }

  static INLINE bool says(uint32 summary, uint32 fact, int warp_row, int top) {
    return summary >> warp_row / 2 & fact << top / GROUP;
  }

  // Whether the 16 queries from `query + warp_row` see nothing of a group, from `top` on.
  INLINE bool misses(uint32 summary, int query, int warp_row, int key, int top) const {
    if (!exists(key + top, keys) || !exists(query + warp_row, queries)) return true;
    if (CAUSAL && key + top >= query + warp_row + 16) return true;
    return present<Mask> && !says(summary, VISIBLE, warp_row, top);
  }

  // The mask at the thread's eight keys of the group from `key`. Its edges repeat outwards.
  INLINE Pack<Mask, 8> read(int row, int key) const {
    const Mask* values = mask + (exists(row, queries) ? row : queries - 1) * masks.query_stride;
    const int first = key + own_keys();
    if (MASK_ALIGNED) return load<Mask, 8>(values + (exists(first, keys) ? first : keys - 8));
    Pack<Mask, 8> eight;
    EACH(i, 8) eight[i] = values[minimum(first + i, keys - 1) * masks.key_stride];
    return eight;
  }

  // Turn products into scores. Unless SCALES_FIRST, the scale is left for the exponent's own
  // multiplication, which is only sound for a positive scale and with nothing added.
  INLINE void apply(Scores& scores, Value scale, uint32 summary, int query, int warp_row, int key,
                    int top) const {
    if (SCALES_FIRST)  // fma rounds the product here; a plain one might merge into a later sum
      EACH(half, 2)
        EACH(i, 8) scores(half, i) = fma(scores(half, i), scale, Value(0));
    key += top;
    if constexpr (present<Mask>)
      if (says(summary, MIXED, warp_row, top))
        EACH(half, 2) {
          const auto eight = read(query + own_row(half), key);
          EACH(i, 8) scores(half, i) = masked(scores(half, i), eight[i]);
        }
    const bool on_diagonal = CAUSAL && key + GROUP > query + warp_row;
    if (!PACKED && !on_diagonal && exists(key + GROUP - 1, keys)) return;
    EACH(half, 2) {
      const int row = query + own_row(half), own = key + own_keys();
      const Span span = PACKED ? masks.spans[minimum(row, queries - 1)]
                               : Span{0, CAUSAL ? minimum(keys, row + 1) : keys};
      EACH(i, 8)
        if (i >= span.end - own || (PACKED && i < span.first - own))
          scores(half, i) = lowest<Value>();
    }
  }

  template <class T> static INLINE Value masked(Value score, T entry) {
    if constexpr (same<T, bool>) return entry ? score : lowest<Value>();
    else return score + convert<Value>(entry);
  }
};

// Attention's operands, and the walk of one tile of queries over its keys.
#pragma once
#include "attention_mask.cuh"
#include "attention_products.cuh"

struct Operands {
  Heads<KEY_SIZE, Q_STRIDE> q;
  Heads<KEY_SIZE, K_STRIDE> k;
  Heads<VALUE_SIZE, V_STRIDE> v;
  Heads<VALUE_SIZE, OUT_STRIDE> out;
  Statistics* statistics;  // (batch, heads, queries)
  Masks masks;
  Problem problem;
};

// Streams the keys and values that a tile of queries sees through shared memory. With two STAGES,
// the next tile arrives while the present one is used.
struct KeyStream {
  Rows<KEY_SIZE>* const k;
  Rows<VALUE_SIZE>* const v;
  const Head<KEY_SIZE, K_STRIDE> k_head;
  const Head<VALUE_SIZE, V_STRIDE> v_head;
  const Sight sight;
  const int query;
  const Span span;
  const int first;

  INLINE KeyStream(const Operands& in, Rows<KEY_SIZE>* k, Rows<VALUE_SIZE>* v, uint32 head,
                   int query)
      : k(k),
        v(v),
        k_head(in.k.at(head / GROUPS, in.problem.key_heads())),
        v_head(in.v.at(head / GROUPS, in.problem.key_heads())),
        sight(in.masks, in.problem, head),
        query(query),
        span(sight.keys_of(query)),
        first(next_seen(span.first)) {
    if (!(PACKED || present<Mask>) || first < span.end) start(0, first);
  }

  INLINE int next_seen(int key) const {
    while (present<Mask> && key < span.end && !sight.sees(query, key)) key += TILE;
    return key;
  }

  INLINE void start(int stage, int key) const {
    fetch<true>(k[stage], k_head, key, sight.keys);
    fetch<true>(v[stage], v_head, key, sight.keys);
  }

  // Call use(stage, summary, key, top) for each group that the warp sees something of.
  template <class Use> INLINE void for_each_group(int warp_row, Use use) const {
    for (int key = first, stage = 0, next; key < span.end; key = next, stage ^= STAGES - 1) {
      const uint32 summary = sight.summary(query, key);
      next = next_seen(key + TILE);
      wait_for_copies();
      __syncthreads();  // this stage has arrived, and everyone is done with the other
      if (STAGES == 2 && next < span.end) start(stage ^ 1, next);
#pragma unroll(TENSOR_CORES ? 2 : 1)
      for (int top = 0; top < TILE; top += GROUP)
        if (!sight.misses(summary, query, warp_row, key, top)) use(stage, summary, key, top);
      if (STAGES == 1 && next < span.end) {
        __syncthreads();
        start(0, next);
      }
    }
  }
};

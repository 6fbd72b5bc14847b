// attention: out = drop(softmax(scale * q @ k.T + mask)) @ v, and its gradients.
//
// Reads   q, k, v, grad (batch, heads, positions, features) and a bool mask, any strides
// Writes  out, or grad_q, grad_k and grad_v, with contiguous rows
//
// A task takes a head, QUERIES rows at a time, so the weights never leave the cache. Backward
// computes them again from q and k alone: it needs nothing that the forward kernel wrote.
#include "product.h"

struct Heads {
  Matrix first;
  int64 batch_step, head_step;

  INLINE Matrix of(int64 batch, int64 head) const {
    return {first.data + batch * batch_step + head * head_step, first.row_step, first.column_step};
  }
};

struct Args {
  Heads q, k, v, out, grad_q, grad_k, grad_v;  // backward has the gradient of `out` in its place
  struct {
    const bool* data;
    int64 row_step, column_step, batch_step, head_step;
  } mask;
  DropoutArgs dropout;
  Value* scratch;  // (threads, 3, QUERIES, keys)
  int64 batch, heads, groups, queries, keys, features, value_features, causal;
  float64 scale;
};

static bool surely_finite(Matrix x, int64 rows, int64 columns) {
  if (x.column_step != 1) return false;
  Vector sums = {};
  Value rest = 0;
  for (int64 row = 0, i; row < rows; ++row) {
    for (i = 0; i + LANES <= columns; i += LANES) sums += *(Vector*)&x.at(row, i);
    for (; i < columns; ++i) rest += x.at(row, i);
  }
  EACH(lane, LANES) rest += sums[lane];
  return rest * 0 == 0;
}

struct Head {
  const Args& args;
  const int64 batch, head;
  const Matrix q = args.q.of(batch, head), out = args.out.of(batch, head);
  const Matrix k = args.k.of(batch, head / args.groups), v = args.v.of(batch, head / args.groups);

  // Future keys have weight zero and can be skipped, unless a NaN has to spread through them.
  bool can_skip() const {
    return args.causal && surely_finite(k, args.keys, args.features) &&
           surely_finite(v, args.keys, args.value_features);
  }

  void weigh(Matrix weights, int64 top, int64 rows, int64 keys) const {
    multiply(weights, q.from(top), k.transposed(), rows, keys, args.features, false);
    const Value scale = args.scale;
    const auto mask = args.mask;
    for (int64 query = top; query < top + rows; ++query) {
      Value* row = &weights.at(query - top, 0);
      ACROSS(i, keys) row[i] *= scale;
      if (args.causal)
        ACROSS(i, keys - query - 1) row[query + 1 + i] += lowest<Value>();
      if (mask.data) {
        const bool* attends =
            mask.data + batch * mask.batch_step + head * mask.head_step + query * mask.row_step;
        ACROSS(i, keys) row[i] += attends[i * mask.column_step] ? 0 : lowest<Value>();
      }
      Value peak = peak_of(keys, row);
      const bool blind = mask.data && peak == lowest<Value>();  // nothing to attend to: all zero
      if (blind) peak = 0;
      ACROSS(i, keys) row[i] = exp(row[i] - peak);
      const Value total = sum_of(keys, itself, row);
      const Value share = blind && total == 0 ? 0 : 1 / total;
      ACROSS(i, keys) row[i] *= share;
    }
  }

  void drop_from(Value* row, int64 query, int64 keys) const {
    drop(args.dropout, row, keys, ((batch * args.heads + head) * args.queries + query) * args.keys);
  }
};

INLINE Matrix scratch(const Args& args, int thread, int which) {
  return Matrix{args.scratch, args.keys, 1}.from((thread * 3 + which) * QUERIES);
}

ENTRY(attention, Args) {
  in_parallel(args.batch * args.heads, [&](int64 task, int thread) {
    const Head head{args, task / args.heads, task % args.heads};
    const Matrix weights = scratch(args, thread, 0);
    const bool skips = head.can_skip();
    for (int64 top = 0; top < args.queries; top += QUERIES) {
      const int64 rows = least(QUERIES, args.queries - top),
                  keys = skips ? least(top + rows, args.keys) : args.keys;
      head.weigh(weights, top, rows, keys);
      for (int64 row = 0; row < rows; ++row) head.drop_from(&weights.at(row, 0), top + row, keys);
      multiply(head.out.from(top), weights, head.v, rows, args.value_features, keys, false);
    }
  });
}

// A task takes all the query heads that share a key head, so it alone adds to their gradients.
ENTRY(attention_backward, Args) {
  const int64 key_heads = args.heads / args.groups, features = args.features,
              value_features = args.value_features;
  in_parallel(args.batch * key_heads, [&](int64 task, int thread) {
    const int64 batch = task / key_heads, key_head = task % key_heads;
    const Matrix weights = scratch(args, thread, 0), flows = scratch(args, thread, 1),
                 kept = scratch(args, thread, 2);
    const Matrix grad_k = args.grad_k.of(batch, key_head), grad_v = args.grad_v.of(batch, key_head);
    const Value scale = args.scale;
    for (int64 key = 0; key < args.keys; ++key) {
      __builtin_memset(&grad_k.at(key, 0), 0, features * sizeof(Value));
      __builtin_memset(&grad_v.at(key, 0), 0, value_features * sizeof(Value));
    }
    for (int64 member = 0; member < args.groups; ++member) {
      const Head head{args, batch, key_head * args.groups + member};
      const Matrix grad = head.out, grad_q = args.grad_q.of(batch, head.head);
      const bool skips = head.can_skip() && surely_finite(head.q, args.queries, features) &&
                         surely_finite(grad, args.queries, value_features);
      for (int64 top = 0; top < args.queries; top += QUERIES) {
        const int64 rows = least(QUERIES, args.queries - top),
                    keys = skips ? least(top + rows, args.keys) : args.keys;
        head.weigh(weights, top, rows, keys);
        multiply(flows, grad.from(top), head.v.transposed(), rows, keys, value_features, false);
        for (int64 row = 0; row < rows; ++row) {
          Value *weight = &weights.at(row, 0), *flow = &flows.at(row, 0), *keep = &kept.at(row, 0);
          ACROSS(i, keys) keep[i] = weight[i];
          head.drop_from(keep, top + row, keys);
          const Value total = sum_of(keys, times, flow, keep);
          ACROSS(i, keys) flow[i] = scale * (flow[i] * keep[i] - weight[i] * total);
        }
        multiply(grad_q.from(top), flows, head.k, rows, features, keys, false);
        multiply(grad_k, flows.transposed(), head.q.from(top), keys, features, rows, true);
        multiply(grad_v, kept.transposed(), grad.from(top), keys, value_features, rows, true);
      }
    }
  });
}

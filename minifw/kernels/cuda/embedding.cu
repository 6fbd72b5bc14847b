// embedding: rows[t] = table[ids[t]], or, backward, table[ids[t]] += rows[t].
//
// Needs   contiguous tensors, VECTOR dividing the width, and for backward a `TableGradient`
//
// Backward adds with atomics in float32 or wider, so repeated ids sum in no fixed order.
// A bad id reads zeros and adds nothing.
#include "embedding.cuh"

struct Args {
  Table* table;
  const Id* ids;
  Rows* rows;
  const int32* uses;
  int64 count, width, size, padding;
  IndexCheck check;
};

KERNEL(THREADS) {
  const int64 first = global_thread() * VECTOR;
  if (first >= args.count) return;
  const Index token = Index(first) / Index(args.width);
  const int64 id = args.ids[token];
  const bool valid = args.check.passes(id, args.size);
  Table* place = args.table + (valid ? id : 0) * args.width + (first - token * args.width);
  if (!BACKWARD)
    store(args.rows + first, valid ? load<Table, VECTOR>(place) : Pack<Table, VECTOR>{});
  else if (valid && id != args.padding)
    add_to_row(place, load<Table, VECTOR>(args.rows + first), is_used_once(args.uses, id));
}

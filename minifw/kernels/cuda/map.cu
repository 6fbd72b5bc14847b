// map: any elementwise formula, from one op to a fusion group.
//
// Reads   tensors with any strides, broadcast ones included, and numbers
// Writes  one or more tensors with any strides; an output may be exactly one of the inputs
//
// A thread handles VECTOR neighbours along the innermost dimension. The launcher has sorted and
// merged the dimensions, and turned the formula into READS, STEPS and WRITES.
#include "scalar.cuh"
#include "strided.cuh"

struct Args {
  Word operands[OPERANDS];  // inputs, then outputs
  int64 count;
  Strides<OPERANDS, RANK> strides;
};

// An operand that does not change along the innermost dimension is read once.
template <class T, bool ADVANCES> INLINE Pack<T, VECTOR> read(Word operand, Index offset) {
  const T* address = static_cast<const T*>(operand.pointer) + offset;
  if constexpr (ADVANCES) return load<T, VECTOR>(address);
  Pack<T, VECTOR> repeated;
  EACH(lane, VECTOR) repeated[lane] = *address;
  return repeated;
}

KERNEL(THREADS) {
  if (global_thread() >= args.count) return;
  Index offsets[OPERANDS];
  args.strides.locate(global_thread(), offsets);
  READS
  EACH(lane, VECTOR) {
    STEPS
  }
  WRITES
}

// row_group: a formula of elementwise steps and folds, such as a norm that has no kernel of its
// own.
//
// Reads   tensors that broadcast to (rows, width), with any strides, and numbers
// Writes  such tensors, or one value per row; and for each sum down the rows, this block's part,
//         which finish_sums then adds up
//
// A row stays in its threads' registers. The launcher has turned the formula into SET_UP, STEPS and
// FINISH. Folds have a fixed order, so the result repeats bit for bit.
#include "rows.cuh"
#include "scalar.cuh"
#include "strided.cuh"

struct Args {
  Word operands[OPERANDS];  // inputs, then outputs
  int64 rows, width;
  int64 steps[OPERANDS];  // along a row
  Strides<OPERANDS, RANK> strides;
};

template <class T> using Row = Pack<T, VECTOR>[PACKS];

INLINE int column_of(int pack) { return (pack * ROW_THREADS + row_lane()) * VECTOR; }
INLINE int width_of(const Args& args) { return FULL ? PACKS * ROW_THREADS * VECTOR : args.width; }
INLINE bool in_row(const Args& args, int pack) { return FULL || column_of(pack) < width_of(args); }

#define EACH_PACK_IN_ROW \
  EACH(pack, PACKS)      \
    if (in_row(args, pack))
#define EACH_ELEMENT EACH_PACK_IN_ROW EACH(lane, VECTOR)
// Steps run past the row's end too, on zeros: a branch in each would cost more than the work.
#define EACH_PLACE  \
  EACH(pack, PACKS) \
    EACH(lane, VECTOR)
#define AT(T, operand) (static_cast<T*>(args.operands[operand].pointer) + offsets[operand])

#define EXPECT(T, operand, count) \
  if (has_next) prefetch_row(static_cast<T*>(args.operands[operand].pointer) + next[operand], count)

template <class T> INLINE void read(const Args& args, int operand, const T* start, Row<T>& row) {
  const int64 step = VECTOR > 1 ? 1 : args.steps[operand];
  EACH_PACK_IN_ROW row[pack] = load<T, VECTOR>(start + column_of(pack) * step);
}

template <class T, class Value>
INLINE void write(const Args& args, int operand, T* start, const Row<Value>& row) {
  const int64 step = VECTOR > 1 ? 1 : args.steps[operand];
  EACH_PACK_IN_ROW store(start + column_of(pack) * step, row[pack]);
}

// A row's many divisions by one positive number. One Newton step makes each product with the
// inverse the rounded quotient, at a third of a division's instructions. If x is under 1e-30, the
// last bit may differ.
INLINE bool has_inverse(float y) { return y > 1e-30f && y < 1e30f; }
INLINE float divide_by_inverse(float x, float y) {
  const float inverse = 1 / y;
  float quotient = x * inverse;
  // The excess is subtracted, since adding a shortfall would lose a zero's sign.
  if (fabs(quotient) < highest<float>()) quotient = fma(-fma(y, quotient, -x), inverse, quotient);
  return quotient;
}

INLINE void finish_columns(const Args& args, int operand, const Row<Sum>& sums) {
  Sum* own = static_cast<Sum*>(args.operands[operand].pointer) + int64(blockIdx.x) * width_of(args);
  EACH(pack, PACKS) store_column_sums(own + column_of(pack), sums[pack], in_row(args, pack));
}

INLINE void finish_total(const Args& args, int operand, const Row<Sum>& sums) {
  Sum total = 0;
  EACH_ELEMENT total += sums[pack][lane];
  Sum* own = static_cast<Sum*>(args.operands[operand].pointer) + blockIdx.x;
  store_column_sums(own, Pack<Sum, 1>{row_sum(total)}, row_lane() == 0);
}

KERNEL(THREADS) {
  SET_UP
  // The loop is the same for the whole block, since its body has barriers.
  const int64 stride = int64(gridDim.x) * ROWS_PER_BLOCK;
  for (int64 top = int64(blockIdx.x) * ROWS_PER_BLOCK; top < args.rows; top += stride) {
    const int64 row = args.rows - 1 - top - row_in_block();  // from the end: see `own_block`
    const bool active = row >= 0;
    Index offsets[OPERANDS];
    args.strides.locate(active ? row : 0, offsets);
    const bool has_next = WALKS && row >= stride;
    Index next[OPERANDS];
    args.strides.locate(has_next ? row - stride : 0, next);
    STEPS
    if (!WALKS) break;  // there is a block for every row
  }
  FINISH
}

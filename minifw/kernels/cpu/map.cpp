// map: any elementwise formula, from one op to a fusion group.
//
// Reads   tensors with any strides, broadcast ones included, and numbers
// Writes  one or more tensors with any strides; an output may be exactly one of the inputs
//
// The launcher has merged the dimensions, and turned the formula into SET_UP and STEPS.
union Word {
  void* pointer;
  float64 real;
  int64 integer;
};

struct Args {
  Word operands[OPERANDS];  // inputs, then outputs
  int64 count, rank;
  struct {
    int64 size, steps[OPERANDS];
  } dims[];  // innermost first
};

constexpr int64 CHUNK = 8192;

ENTRY(map, Args) {
  in_parallel(ceil_div(args.count, CHUNK), [&](int64 task, int) {
    const int64 end = least((task + 1) * CHUNK, args.count), width = args.dims[0].size;
    for (int64 first = task * CHUNK, length; first < end; first += length) {
      length = least(end - first, width - first % width);
      int64 offsets[OPERANDS] = {};
      for (int64 dim = 0, rest = first; dim < args.rank; rest /= args.dims[dim++].size)
        EACH(operand, OPERANDS)
          offsets[operand] += rest % args.dims[dim].size * args.dims[dim].steps[operand];
      SET_UP
      ACROSS(i, length) {
        STEPS
      }
    }
  });
}

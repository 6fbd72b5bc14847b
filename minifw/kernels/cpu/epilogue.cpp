// epilogue: out = residual + drop(act(x + bias)). epilogue_backward: the gradients of x and bias.
//
// Needs   contiguous tensors; an absent one is a null pointer
#include "rows.h"

INLINE Value activate(Value x) { return ACTIVATION; }
INLINE Value through_activation(Value grad, Value x) { return ACTIVATION_BACKWARD; }

struct Forward {
  const Value *x, *residual, *bias;
  DropoutArgs dropout;
  Value* out;
  Rows rows;
};

ENTRY(epilogue, Forward) {
  args.rows.each([args](int64, int64 first, Part part) {
    const Value* x = args.x + first;
    Value* out = args.out + first;
    if (args.bias)
      ACROSS(i, part.width) out[i] = activate(x[i] + args.bias[i]);
    else
      ACROSS(i, part.width) out[i] = activate(x[i]);
    drop(args.dropout, out, part.width, first);
    if (args.residual)
      ACROSS(i, part.width) out[i] += args.residual[first + i];
  });
}

struct Backward {
  const Value *grad, *x, *bias;
  DropoutArgs dropout;
  Value *grad_x, *grad_bias;
  Rows rows;
};

ENTRY(epilogue_backward, Backward) {
  args.rows.each([args](int64, int64 first, Part part) {
    const Value *x = args.x + first, *bias = args.bias;
    Value* grad = args.grad_x ? args.grad_x + first : part.spare();
    ACROSS(i, part.width) grad[i] = args.grad[first + i];
    drop(args.dropout, grad, part.width, first);
    if (bias)
      ACROSS(i, part.width) grad[i] = through_activation(grad[i], x[i] + bias[i]);
    else if (args.x)
      ACROSS(i, part.width) grad[i] = through_activation(grad[i], x[i]);
    if (args.grad_bias) part.add(0, grad);
  });
  args.rows.store_sums(0, args.grad_bias);
}

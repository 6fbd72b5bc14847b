// What a recurrent cell's two kernels share: a thread per element of the state, and its gates.
#pragma once
#include "scalar.cuh"

// GATES is 4 for an LSTM (i, f, g, o), 3 for a GRU (r, z, n), and 1 for tanh or RELU.
struct Step {
  const Element* a;       // (batch, GATES * size): the input's share of the gates
  const Element* b;       // the same from the state
  const Element* h;       // (batch, size), before the step
  const Value* c;         // likewise, for an LSTM
  const Value* peephole;  // (3, size), or null
  const int64* lengths;   // or null
  int64 time, batch, size;
};

struct Cell {
  int64 place, row, column, first_gate;
  Value a[GATES], b[GATES], old_h = 0, old_c = 0, peephole[3] = {};
  Value gates[GATES], h, c = 0, squashed;
  bool active;

  // A step is too short to hide a load's latency, so no load here waits for another.
  INLINE Cell(const Step& step, int64 place) : place(place) {
    row = place / step.size, column = place % step.size;
    first_gate = row * GATES * step.size + column;
    EACH(gate, GATES) {
      a[gate] = widen(step.a[first_gate + gate * step.size]);
      b[gate] = widen(step.b[first_gate + gate * step.size]);
    }
    old_h = widen(step.h[place]);
    if constexpr (GATES == 4) old_c = step.c[place];
    if (GATES == 4 && step.peephole)
      EACH(i, 3) peephole[i] = step.peephole[i * step.size + column];
    active = !step.lengths || step.time < step.lengths[row];
  }

  INLINE void advance() {
    if constexpr (GATES == 4) {
      EACH(i, 2) gates[i] = sigmoid(a[i] + b[i] + peephole[i] * old_c);
      gates[2] = tanh(a[2] + b[2]);
      c = gates[1] * old_c + gates[0] * gates[2];
      gates[3] = sigmoid(a[3] + b[3] + peephole[2] * c);
      squashed = tanh(c);
      h = gates[3] * squashed;
    } else if constexpr (GATES == 3) {
      EACH(i, 2) gates[i] = sigmoid(a[i] + b[i]);
      gates[2] = tanh(a[2] + gates[0] * b[2]);
      h = (1 - gates[1]) * gates[2] + gates[1] * old_h;
    } else {
      h = RELU ? maximum(a[0] + b[0], Value(0)) : tanh(a[0] + b[0]);
    }
  }
};

// What a recurrent cell's two kernels share: a thread per element of the state, and its gates.
#pragma once
#include "cell_gates.cuh"

struct Step {
  const Element* a;       // (batch, GATES * size): the input's share of the gates
  const Element* b;       // the same from the state
  const Element* h;       // (batch, size), before the step
  const Value* c;         // likewise, for an LSTM
  const Value* peephole;  // (3, size), or null
  const int64* lengths;   // or null
  int64 time, batch, size;
};

struct Cell : Gates {
  int64 place, row, column, first_gate;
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
};

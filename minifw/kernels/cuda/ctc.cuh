// What CTC's two kernels share.
#pragma once
#include "alignment.cuh"

template <class T> struct Frames {  // (steps, batch, classes)
  T* data;
  int64 time_stride, sample_stride, class_stride;

  INLINE T& at(int64 time, int64 sample, int64 label) const {
    return data[time * time_stride + sample * sample_stride + label * class_stride];
  }
};

// Links the places of a target that hold the same label, so that one thread can sum them in order.
struct Repeat {
  int32 is_first, next;  // `next` is the target's length if there is none
};

// Where a row of alpha (direction 0) or of beta (1) starts.
INLINE int64 row_of(const Problem& problem, int direction, int64 time, int64 sample) {
  return ((direction * problem.steps + time) * problem.batch + sample) * (2 * problem.longest + 1);
}

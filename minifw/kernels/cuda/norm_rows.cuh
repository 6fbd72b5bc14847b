// Where a norm's rows come from, and where their gradients go: a matrix, or, if there are TABLES,
// the sum of one looked-up row of each.
#pragma once
#include "embedding.cuh"
#include "norm.cuh"

using Index = uint32;
#include "strided.cuh"

template <class T, int COUNT = TABLES> struct Rows {
  struct {
    T* table;  // null for a gradient that nobody wants
    const void* ids;
    const int32* uses;  // see `is_used_once`
    int64 size, id_bytes;
  } lookups[COUNT];
  Strides<COUNT, ID_RANK> strides;  // from a row to its place in each tensor of ids
  IndexCheck check;

  struct Row {
    T* starts[COUNT];  // null after a bad id, which then reads zeros and adds nothing
    bool alone[COUNT];

    INLINE Values read(int column) const {
      Values terms[COUNT] = {};
      EACH(t, COUNT)
        if (starts[t]) terms[t] = load<Value, VECTOR>(starts[t] + column);
      EACH(t, COUNT - 1)
        EACH(i, VECTOR) terms[0][i] += terms[t + 1][i];
      return terms[0];
    }

    INLINE void write(int column, const Values& values) const {
      if constexpr (present<T>) {
        Pack<T, VECTOR> terms;
        EACH(i, VECTOR) terms[i] = values[i];
        EACH(t, COUNT)
          if (starts[t]) add_to_row(starts[t] + column, terms, alone[t]);
      }
    }
  };

  INLINE void expect(int64) const {}
  INLINE Row row(int64 index, bool active) const {
    Row found = {};
    Index offsets[COUNT];
    strides.locate(index, offsets);
    EACH(t, COUNT)
      if (active && lookups[t].table) {
        const void* ids = lookups[t].ids;
        const int64 id = lookups[t].id_bytes == 8 ? static_cast<const int64*>(ids)[offsets[t]]
                                                  : static_cast<const int32*>(ids)[offsets[t]];
        if (!check.passes(id, lookups[t].size)) continue;
        found.starts[t] = lookups[t].table + id * WIDTH;
        found.alone[t] = is_used_once(lookups[t].uses, id);
      }
    return found;
  }
};

template <class T> struct Rows<T, 0> {
  T* start;

  INLINE void expect(int64 index) const { prefetch_row(start + index * WIDTH, WIDTH); }
  INLINE Rows row(int64 index, bool) const { return {start + index * WIDTH}; }
  INLINE Values read(int column) const { return load<Value, VECTOR>(start + column); }
  INLINE void write(int column, const Values& values) const { store(start + column, values); }
};

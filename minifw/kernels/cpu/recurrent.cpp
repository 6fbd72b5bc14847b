// recurrence: a recurrent cell over all steps. recurrence_backward: the way back through them.
//
// Reads and writes the tensors of ops/recurrence.py; an absent one is a null pointer
// Needs   contiguous tensors, except `out` and its gradient
//
// The weight is packed once. A tile is a few sequences by a slice of the state: its share of the
// step's product goes straight to its cells. Tiles depend on shapes alone, so threads change no
// bit.
#include "cell_gates.cuh"
#include "product.h"

constexpr int STRIP = TILE_ROWS == 12 ? 8 : TILE_ROWS;  // 8 divides the usual batches, unlike 12
constexpr int SLICE = TILE_COLUMNS;
constexpr Value ZEROS[SLICE] = {};

struct Tile {
  int64 time, top, rows, left, width;
};

// sums = a @ panel, for at most ROWS rows. A small batch pays for no rows of padding.
template <int ROWS = STRIP>
static void multiply_strip(Value (*sums)[SLICE], Matrix a, const Value* panel, int64 rows,
                           int64 depth) {
  if (rows >= ROWS) {
    for (int64 k = 0; k < depth; k += BLOCK_DEPTH)
      multiply_tile<ROWS>({*sums, SLICE, 1}, {a.data + k, a.row_step, 1}, panel + k * SLICE,
                          least(BLOCK_DEPTH, depth - k), k > 0);
    sums += ROWS, a = a.from(ROWS), rows -= ROWS;
  }
  if constexpr (ROWS > 1) multiply_strip<(ROWS > 4 ? 4 : ROWS / 2)>(sums, a, panel, rows, depth);
}

INLINE void copy_or_zero(Value* target, const Value* source, int64 count) {
  if (source) __builtin_memcpy(target, source, count * sizeof(Value));
  else __builtin_memset(target, 0, count * sizeof(Value));
}

INLINE void copy_strided(Value* target, int64 target_step, const Value* source, int64 source_step,
                         int64 count) {
  if (target_step == 1 && source_step == 1)
    ACROSS(i, count) target[i] = source[i];
  else
    ACROSS(i, count) target[i * target_step] = source[i * source_step];
}

// What both directions take.
struct Layer {
  Value *a, *b, *h, *c, *weight, *peephole;
  const int64* lengths;
  Value* panels;  // workspace: (slices, GATES * size, SLICE)
  int64 steps, batch, size, direction, threads, splits_steps;

  INLINE int64 first_time() const { return direction > 0 ? 0 : steps - 1; }
  INLINE int64 last_time() const { return steps - 1 - first_time(); }
  INLINE bool is_active(int64 time, int64 row) const { return !lengths || time < lengths[row]; }
  INLINE Value* panel(int64 left) const { return panels + left * GATES * size; }
  INLINE int64 state_at(int64 time, int64 row) const { return (time * batch + row) * size; }
  INLINE int64 gates_at(int64 time, int64 row) const { return GATES * state_at(time, row); }

  // The cells of one row of a tile, advanced by a step: cells(i).
  INLINE auto cells(const Tile& tile, int64 row) const {
    const int64 gates = gates_at(tile.time, row) + tile.left,
                state = state_at(tile.time, row) + tile.left;
    const Value* peeps = peephole ? peephole + tile.left : ZEROS;
    return [=, *this, peep_step = peephole ? size : 0](int64 i) __attribute__((always_inline)) {
      Gates cell;
      EACH(gate, GATES) {
        cell.a[gate] = a[gates + gate * size + i];
        cell.b[gate] = b[gates + gate * size + i];
      }
      cell.old_h = h[state + i];
      if constexpr (GATES == 4) {
        cell.old_c = c[state + i];
        EACH(gate, 3) cell.peephole[gate] = peeps[gate * peep_step + i];
      }
      cell.advance();
      return cell;
    };
  }

  // work(left, width)
  template <class Work> void each_slice(const Work& work) const {
    in_parallel(ceil_div(size, SLICE),
                [&](int64 slice, int) { work(slice * SLICE, least(SLICE, size - slice * SLICE)); });
  }

  // work(tile), for each tile after those of its sequences' step before. Either a thread takes some
  // sequences through all steps and never waits, or it takes some slices of each step and so needs
  // only their part of the weight in its cache.
  template <class Work> void each_tile(int64 start, int64 stride, const Work& work) const {
    const int64 strips = ceil_div(batch, STRIP), slices = ceil_div(size, SLICE);
    const int64 groups = least(strips, splits_steps ? ceil_div(threads, slices) : threads);
    const auto run = [&](int64 step, int64 group, int64 slice) {
      for (int64 strip = strips * group / groups; strip < strips * (group + 1) / groups; ++strip)
        work(Tile{start + step * stride, strip * STRIP, least(STRIP, batch - strip * STRIP),
                  slice * SLICE, least(SLICE, size - slice * SLICE)});
    };
    if (splits_steps)
      for (int64 step = 0; step < steps; ++step)
        in_parallel(slices * groups,
                    [&](int64 task, int) { run(step, task % groups, task / groups); });
    else
      in_parallel(groups, [&](int64 group, int) {
        for (int64 step = 0; step < steps; ++step)
          for (int64 slice = 0; slice < slices; ++slice) run(step, group, slice);
      });
  }
};

struct Forward {
  Layer layer;
  const Value *h0, *c0, *bias;
  Value *last_h, *last_c;
  Matrix out;
  int64 out_time_step;
};

__attribute__((noinline)) static void step_forward(const Forward args, const Tile tile) {
  const Layer& layer = args.layer;
  const int64 size = layer.size, time = tile.time;
  EACH(gate, GATES) {
    alignas(64) Value sums[STRIP][SLICE];
    multiply_strip(sums, {layer.h + layer.state_at(time, tile.top), size, 1},
                   layer.panel(tile.left) + gate * size * SLICE, tile.rows, size);
    const int64 column = gate * size + tile.left;
    const Value* bias = args.bias ? args.bias + column : ZEROS;
    for (int64 row = 0; row < tile.rows; ++row) {
      Value* b = layer.b + layer.gates_at(time, tile.top + row) + column;
      ACROSS(i, tile.width) b[i] = sums[row][i] + bias[i];
    }
  }
  const bool is_last = time == layer.last_time();
  for (int64 row = tile.top; row < tile.top + tile.rows; ++row) {
    const int64 now = layer.state_at(time, row) + tile.left,
                next = layer.state_at(is_last ? 0 : time + layer.direction, row) + tile.left;
    Value *h = is_last ? args.last_h : layer.h, *c = is_last ? args.last_c : layer.c;
    const bool active = layer.is_active(time, row);
    if (active) {
      const auto cells = layer.cells(tile, row);
      ACROSS(i, tile.width) {
        const Gates cell = cells(i);
        h[next + i] = cell.h;
        if constexpr (GATES == 4) c[next + i] = cell.c;
      }
    } else {
      copy_or_zero(h + next, layer.h + now, tile.width);
      if constexpr (GATES == 4) copy_or_zero(c + next, layer.c + now, tile.width);
    }
    copy_strided(&args.out.at(row, tile.left) + time * args.out_time_step, args.out.column_step,
                 active ? h + next : ZEROS, 1, tile.width);
  }
}

ENTRY(recurrence, Forward) {
  const Layer& layer = args.layer;
  const int64 size = layer.size, first = layer.state_at(layer.first_time(), 0);
  copy_or_zero(layer.h + first, args.h0, layer.batch * size);
  if constexpr (GATES == 4) copy_or_zero(layer.c + first, args.c0, layer.batch * size);
  layer.each_slice([&](int64 left, int64 width) {
    for (int gate = 0; gate < GATES; ++gate)
      pack<SLICE>(layer.panel(left) + gate * size * SLICE,
                  Matrix{layer.weight, 1, size}.from(0, gate * size + left), size, width);
  });
  layer.each_tile(layer.first_time(), layer.direction,
                  [&](const Tile& tile) { step_forward(args, tile); });
}

struct Backward {
  Layer layer;
  const Value *grad_last_h, *grad_last_c;
  Value *grad_a, *grad_b;                   // the same tensor, except for a GRU
  Value *grad_h, *grad_c, *peephole_terms;  // carried from step to step
  Matrix grad;
  int64 grad_time_step;
};

__attribute__((noinline)) static void step_backward(const Backward args, const Tile tile) {
  const Layer& layer = args.layer;
  const int64 size = layer.size, time = tile.time;
  alignas(64) Value product[STRIP][SLICE], grad[SLICE] = {}, terms[3][SLICE];
  if (time == layer.last_time()) copy_or_zero(*product, nullptr, STRIP * SLICE);
  else
    multiply_strip(
        product, {args.grad_b + layer.gates_at(time + layer.direction, tile.top), GATES * size, 1},
        layer.panel(tile.left), tile.rows, GATES * size);
  for (int64 row = tile.top; row < tile.top + tile.rows; ++row) {
    const int64 carried = row * size + tile.left, gates = layer.gates_at(time, row) + tile.left;
    Value *grad_h = args.grad_h + carried, *grad_a = args.grad_a + gates,
          *grad_b = args.grad_b + gates;
    ACROSS(i, tile.width) grad_h[i] += product[row - tile.top][i];
    if (!layer.is_active(time, row)) {
      EACH(gate, GATES) {
        copy_or_zero(grad_a + gate * size, nullptr, tile.width);
        if constexpr (GATES == 3) copy_or_zero(grad_b + gate * size, nullptr, tile.width);
      }
      continue;
    }
    if (args.grad.data)
      copy_strided(grad, 1, &args.grad.at(row, tile.left) + time * args.grad_time_step,
                   args.grad.column_step, tile.width);
    const auto cells = layer.cells(tile, row);
    ACROSS(i, tile.width) {
      Gates cell = cells(i);
      cell.differentiate(grad_h[i] + grad[i], GATES == 4 ? args.grad_c[carried + i] : 0);
      grad_h[i] = cell.grad_old_h;
      EACH(gate, GATES) grad_a[gate * size + i] = cell.grad[gate];
      if constexpr (GATES == 3)
        EACH(gate, 3) grad_b[gate * size + i] = cell.grad_b(gate);
      if constexpr (GATES == 4) {
        args.grad_c[carried + i] = cell.grad_old_c();
        EACH(gate, 3) terms[gate][i] = cell.grad_peephole(gate);
      }
    }
    if (GATES == 4 && args.peephole_terms)
      for (int gate = 0; gate < 3; ++gate)
        ACROSS(i, tile.width)
          args.peephole_terms[(row * 3 + gate) * size + tile.left + i] += terms[gate][i];
  }
}

ENTRY(recurrence_backward, Backward) {
  const Layer& layer = args.layer;
  const int64 size = layer.size, count = layer.batch * size;
  copy_or_zero(args.grad_h, args.grad_last_h, count);
  if constexpr (GATES == 4) copy_or_zero(args.grad_c, args.grad_last_c, count);
  if (args.peephole_terms) copy_or_zero(args.peephole_terms, nullptr, 3 * count);
  layer.each_slice([&](int64 left, int64 width) {
    pack<SLICE>(layer.panel(left), {layer.weight + left, size, 1}, GATES * size, width);
  });
  layer.each_tile(layer.last_time(), -layer.direction,
                  [&](const Tile& tile) { step_backward(args, tile); });
}

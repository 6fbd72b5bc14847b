// Hopper's own instructions: barriers in shared memory, and the tensor copy engine.
#pragma once
#include "tensor_core.cuh"

struct alignas(64) TensorMap {  // made by the driver
  uint64 opaque[16];
};

// It flips between two phases. A phase ends when all arrivals, and all expected bytes, are in.
struct Barrier {
  uint64 state;

  INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }
  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  INLINE void arrive_expecting(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }
  // Wait for the end of phase `number`. Phase -1 counts as over.
  INLINE void wait(int number) {
    uint32 over;
    do {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, "
          "0, p; }"
          : "=r"(over)
          : "r"(shared_address(this)), "r"(number & 1)
          : "memory");
    } while (!over);
  }
};

// Order this thread's use of shared memory, reads too, before later copies. A barrier does not.
INLINE void hand_to_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Start copying the map's box at (row, column). What lies outside the tensor arrives as zeros.
INLINE void copy_box(void* target, const TensorMap& map, int row, int column, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, "
      "%3}], [%4];" ::"r"(shared_address(target)),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&done))
      : "memory");
}

// A box of whole rows, from a (batch, heads, rows, 64) tensor.
INLINE void copy_rows(void* target, const TensorMap& map, int batch, int head, int row,
                      Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(target)),
      "l"(&map), "r"(0), "r"(row), "r"(head), "r"(batch), "r"(shared_address(&done))
      : "memory");
}

INLINE void copy_bytes(void* target, const void* source, int bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(shared_address(&done))
      : "memory");
}

// The copy engine's swizzle repeats every 1024 bytes, so the launcher gives that much to spare.
template <class Shared> INLINE Shared& aligned_shared() {
  char* bytes = static_cast<char*>(dynamic_shared());
  return *reinterpret_cast<Shared*>(bytes + (-shared_address(bytes) & 1023));
}

// A warpgroup hands registers to the others, or takes them.
template <int COUNT> INLINE void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> INLINE void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// The reverse of `load_tiles`.
INLINE void store_tiles(void* row, const uint32 (&tiles)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(tiles[0]), "r"(tiles[1]), "r"(tiles[2]), "r"(tiles[3])
      : "memory");
}

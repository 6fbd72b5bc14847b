// Hopper's own instructions: barriers in shared memory, the tensor copy engine, and wgmma.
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

INLINE void show_barriers_to_copy_engine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Start copying the map's box at (row, column). What lies outside the tensor arrives as zeros.
INLINE void copy_box(void* target, const TensorMap& map, int row, int column, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, "
      "%3}], [%4];" ::"r"(shared_address(target)),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&done))
      : "memory");
}

INLINE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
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

// An operand made of swizzled 128-byte rows, with 1024 bytes between groups of eight rows.
// If it is wider than a row, `box_bytes` lie between its strips of 64 halves.
// The low bits are its address in units of 16 bytes.
INLINE uint64 operand_at(const void* start, int box_bytes) {
  return (shared_address(start) & 0x3ffff) >> 4 | uint64(box_bytes >> 4) << 16 |
         uint64(1024 >> 4) << 32 | 1ull << 62;
}

#define SUMS_4(s, i) "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3])
#define SUMS_16(s, i) SUMS_4(s, i), SUMS_4(s, i + 4), SUMS_4(s, i + 8), SUMS_4(s, i + 12)
#define SUMS_64(s) SUMS_16(s, 0), SUMS_16(s, 16), SUMS_16(s, 32), SUMS_16(s, 48)
#define WGMMA(type)                                                                       \
  asm volatile(                                                                           \
      "{ .reg .pred p; setp.ne.b32 p, %66, 0; "                                           \
      "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type                        \
      " "                                                                                 \
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "           \
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "  \
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "  \
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, " \
      "%64, %65, p, 1, 1, 0, %67; }"                                                      \
      : SUMS_64(sums)                                                                     \
      : "l"(a), "l"(b), "r"(int(adds)), "n"(int(B_BY_ROWS)))

// Start sums (64 x 128) = a (64 x 16) @ b (16 x 128), plus the old sums if `adds`.
template <class Half, bool B_BY_ROWS>
INLINE void start_product(float (&sums)[64], uint64 a, uint64 b, bool adds) {
  if constexpr (same<Half, bfloat16>) WGMMA("bf16");
  else WGMMA("f16");
}

INLINE void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Wait for the products started since `open_products`. Naming the sums keeps their readers after
// it.
INLINE void finish_products(float (&sums)[2][64]) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
               : SUMS_64(sums[0]), SUMS_64(sums[1])::"memory");
}

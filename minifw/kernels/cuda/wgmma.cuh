// Hopper's products. A warpgroup starts them, and may do other work until it waits for them.
//
// It holds 64 rows of sums. Each warp has 16, as tiles of 8 columns like those of tensor_core.cuh.
#pragma once
#include "hopper.cuh"

// An operand made of swizzled 128-byte rows, with 1024 bytes between groups of eight rows.
// If it is wider than a row, `box_bytes` lie between its strips of 64 halves.
// The low bits are its address in units of 16 bytes.
INLINE uint64 operand_at(const void* start, int box_bytes) {
  return (shared_address(start) & 0x3ffff) >> 4 | uint64(box_bytes >> 4) << 16 |
         uint64(1024 >> 4) << 32 | 1ull << 62;
}

#define SUMS_4(s, i) "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3])
#define SUMS_16(s, i) SUMS_4(s, i), SUMS_4(s, i + 4), SUMS_4(s, i + 8), SUMS_4(s, i + 12)
#define SUMS_32(s, i) SUMS_16(s, i), SUMS_16(s, i + 16)
#define FIRST_32                                                           \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NEXT_32                                                                      \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA_OF(type, columns, adds, operands, ...)                                             \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " adds                                            \
               ", 0; "                                                                           \
               "wgmma.mma_async.sync.aligned.m64n" columns "k16.f32." type "." type " " operands \
               "; }" __VA_ARGS__)
#define WGMMA(...)                                                   \
  if constexpr (same<Half, bfloat16>) WGMMA_OF("bf16", __VA_ARGS__); \
  else WGMMA_OF("f16", __VA_ARGS__)

// Start sums (64 x 128) = a (64 x 16) @ b (16 x 128), plus the old sums if `adds`.
template <class Half, bool B_BY_ROWS>
INLINE void start_product(float (&sums)[64], uint64 a, uint64 b, bool adds) {
  WGMMA("128", "%66", "{" FIRST_32 ", " NEXT_32 "}, %64, %65, p, 1, 1, 0, %67", : SUMS_32(sums, 0),
        SUMS_32(sums, 32) : "l"(a), "l"(b), "r"(int(adds)), "n"(int(B_BY_ROWS)));
}

// The same for 64 columns.
template <class Half, bool B_BY_ROWS>
INLINE void start_product(float (&sums)[32], uint64 a, uint64 b, bool adds) {
  WGMMA("64", "%34", "{" FIRST_32 "}, %32, %33, p, 1, 1, 0, %35", : SUMS_32(sums, 0) : "l"(a),
        "l"(b), "r"(int(adds)), "n"(int(B_BY_ROWS)));
}

// The same with `a` in registers, as `multiply_add` takes it.
template <class Half, bool B_BY_ROWS>
INLINE void start_product(float (&sums)[32], const uint32 (&a)[4], uint64 b, bool adds) {
  WGMMA("64", "%37",
        "{" FIRST_32 "}, {%32, %33, %34, %35}, %36, p, 1, 1, %38", : SUMS_32(sums, 0) : "r"(a[0]),
        "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(adds)), "n"(int(B_BY_ROWS)));
}

// Products come in batches, between these two.
INLINE void open_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void close_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving other uses of these registers past this point.
template <int N> INLINE void pin(float (&sums)[N]) {
  EACH(i, N) asm volatile("" : "+f"(sums[i])::"memory");
}
template <int N> INLINE void pin(uint32 (&parts)[N][4]) {
  EACH(i, 4 * N) asm volatile("" : "+r"(parts[i / 4][i % 4])::"memory");
}

// Wait for all batches but the LATEST ones. `results` are then ready to read.
template <int LATEST, class... Results> INLINE void finish_batches(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATEST) : "memory");
  (pin(results), ...);
}

// The instructions that tensor-core kernels need, from Ampere on. The simulator brings its own.
//
// A warp holds a 16 x 8 float tile as four values a thread: with g = lane / 4 and t = lane % 4,
// rows g and g + 8, columns 2t and 2t + 1.
#pragma once
#ifdef __CUDA_ARCH__

INLINE void* dynamic_shared() {
  extern __shared__ __align__(16) char bytes[];
  return bytes;
}

INLINE uint32 shared_address(const void* pointer) {
  return uint32(__cvta_generic_to_shared(pointer));
}

#if __CUDA_ARCH__ >= 800
// Start copying 16 bytes to shared memory, or zeros if not `valid`.
INLINE void copy_async(void* target, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
               "l"(source), "r"(valid ? 16 : 0)
               : "memory");
}
INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#else
INLINE void copy_async(void* target, const void* source, bool valid) {
  using Chunk = Pack<uint32, 4>;
  *static_cast<Chunk*>(target) = valid ? *static_cast<const Chunk*>(source) : Chunk{};
}
INLINE void wait_for_copies() {}
#endif

// Four 8 x 8 tiles of halves from shared memory. Lanes 8i to 8i + 7 give the rows of tile i.
template <bool TRANSPOSED> INLINE void load_tiles(uint32 (&tiles)[4], const void* row) {
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3])
                 : "r"(shared_address(row))
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3])
                 : "r"(shared_address(row))
                 : "memory");
}

#define MMA(type)                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])          \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_top), "r"(b_bottom))

// sum (16 x 8) += a (16 x 16) @ b (16 x 8)
template <class Half>
INLINE void multiply_add(float (&sum)[4], const uint32 (&a)[4], uint32 b_top, uint32 b_bottom) {
  if constexpr (same<Half, bfloat16>) MMA("bf16");
  else MMA("f16");
}

#endif

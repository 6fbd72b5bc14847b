// sleep: one thread spins until `seconds` have passed.
//
// The global timer counts nanoseconds, whatever the clock rate of the card is at the moment.

#ifdef __CUDA_ARCH__
INLINE int64 nanoseconds() {
  int64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}
#else
#include <time.h>
INLINE int64 nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000LL + now.tv_nsec;
}
#endif

struct Args {
  float64 seconds;
};

KERNEL(THREADS) {
  const int64 start = nanoseconds(), duration = int64(args.seconds * 1e9);
  while (nanoseconds() - start < duration) {
  }
}

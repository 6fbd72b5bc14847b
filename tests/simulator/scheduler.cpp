// Runs a grid of a simulated kernel. Alternate launches run blocks in opposite orders, and
// alternate blocks their threads, so that a missing barrier or a race changes a result.
#include <setjmp.h>
#include <ucontext.h>

#include <cstring>
#include <vector>

struct Dim {
  unsigned x, y;
};
extern "C" {
Dim threadIdx, blockIdx, blockDim, gridDim;
alignas(16) char shared_memory[163 << 10];
}

namespace {

constexpr int MOST_THREADS = 1024, WARP = 32, STACK_BYTES = 64 << 10;
enum State { ready, at_shuffle, at_barrier, done };

struct Fiber {
  jmp_buf resume;
  State state;
  std::vector<char> stack;
  unsigned long long offered, received;
  int wanted_lane;
};

Fiber fibers[MOST_THREADS];
jmp_buf scheduler;
void (*kernel)(const void*);
const void* arguments;

// ucontext makes a system call per switch, so it only gets a fiber onto its stack.
void pause(State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  if (!_setjmp(fiber.resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;;) {
    pause(done);
    kernel(arguments);
  }
}

void create(int thread) {
  Fiber& fiber = fibers[thread];
  fiber.stack.resize(STACK_BYTES + 64 * (thread % 64));  // staggered, or the tops share cache sets
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.data(), 0, fiber.stack.size()};
  makecontext(&context, fiber_main, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) void resume(int thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(fibers[thread].resume, 1);
}

// Run a warp until it ends or reaches a barrier. False if only some of it reached a shuffle.
bool run_warp(int first, int lanes, bool reversed) {
  for (;;) {
    int shuffling = 0;
    for (int i = 0; i < lanes; ++i) {
      const int thread = first + (reversed ? lanes - 1 - i : i);
      if (fibers[thread].state == ready) resume(thread);
      shuffling += fibers[thread].state == at_shuffle;
    }
    if (shuffling != WARP) return shuffling == 0;
    for (Fiber* fiber = fibers + first; fiber < fibers + first + WARP; ++fiber) {
      fiber->received = fibers[first + fiber->wanted_lane].offered;
      fiber->state = ready;
    }
  }
}

bool run_block(int threads, bool reversed) {
  const int warps = (threads + WARP - 1) / WARP;
  for (;;) {
    for (int thread = 0; thread < threads; ++thread) fibers[thread].state = ready;
    for (int i = 0; i < warps; ++i) {
      const int first = (reversed ? warps - 1 - i : i) * WARP;
      if (!run_warp(first, threads - first < WARP ? threads - first : WARP, reversed)) return false;
    }
    int waiting = 0;
    for (int thread = 0; thread < threads; ++thread) waiting += fibers[thread].state == at_barrier;
    if (waiting != threads) return waiting == 0;
  }
}

}  // namespace

extern "C" void __syncthreads() { pause(at_barrier); }

extern "C" unsigned long long exchange_in_warp(unsigned long long value, int lane) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.offered = value;
  fiber.wanted_lane = lane;
  pause(at_shuffle);
  return fiber.received;
}

// False if some threads waited at a barrier or shuffle that others never reached.
extern "C" bool run_grid(void (*entry)(const void*), const void* args, unsigned columns,
                         unsigned rows, unsigned threads, unsigned shared_bytes, bool reversed) {
  kernel = entry, arguments = args, gridDim = {columns, rows}, blockDim = {threads, 1};
  for (unsigned thread = 0; thread < threads; ++thread)
    if (fibers[thread].stack.empty()) create(thread);
  for (unsigned i = 0; i < columns * rows; ++i) {
    const unsigned block = reversed ? columns * rows - 1 - i : i;
    blockIdx = {block % columns, block / columns};
    std::memset(shared_memory, 0xff, shared_bytes);
    if (!run_block(threads, reversed != block % 2)) {
      for (Fiber& fiber : fibers) fiber.stack.clear();
      return false;
    }
  }
  return true;
}

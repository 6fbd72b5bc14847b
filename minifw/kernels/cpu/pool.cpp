// The threads that all kernels share.
//
// Each thread has a share of the tasks, so it meets the same rows from kernel to kernel, in its own
// cache. When that is done it takes from the others', so nobody waits for a thread that the system
// has set aside. Idle workers yield for a moment and then sleep.
#include <pthread.h>
#include <sched.h>
#include <time.h>

#define LOAD(x) __atomic_load_n(&(x), __ATOMIC_SEQ_CST)
#define STORE(x, value) __atomic_store_n(&(x), value, __ATOMIC_SEQ_CST)
#define ADD(x, value) __atomic_add_fetch(&(x), value, __ATOMIC_SEQ_CST)

constexpr double SECONDS_AWAKE = 300e-6;  // longer than Python takes between two launches

static struct State {
  pthread_mutex_t in_use = PTHREAD_MUTEX_INITIALIZER, sleep = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
  int started = 1;  // the caller is thread 0
  int64 round = 0, unfinished = 0;
  Task task = nullptr;
  const void* context = nullptr;
  struct alignas(128) {
    int64 left, end;
  } shares[THREADS] = {};
} state;

static void take_tasks(int thread) {
  for (int turn = 0; turn < THREADS; ++turn) {
    auto& share = state.shares[(thread + turn) % THREADS];
    for (int64 left; (left = LOAD(share.left)) > 0;) {
      if (!__sync_bool_compare_and_swap(&share.left, left, left - 1)) continue;
      // The round cannot end before this task does, so its description is safe to read only now.
      state.task(state.context, share.end - left, thread);
      ADD(state.unfinished, -1);
    }
  }
}

static double seconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

static void* work(void* thread) {
  for (;;) {
    const int64 seen = LOAD(state.round);
    take_tasks(intptr_t(thread));
    const double deadline = seconds() + SECONDS_AWAKE;
    while (LOAD(state.round) == seen && seconds() < deadline) sched_yield();
    if (LOAD(state.round) != seen) continue;
    pthread_mutex_lock(&state.sleep);
    while (LOAD(state.round) == seen) pthread_cond_wait(&state.wake, &state.sleep);
    pthread_mutex_unlock(&state.sleep);
  }
}

// A forked child has none of the workers, so it starts afresh.
__attribute__((constructor)) static void prepare_for_fork() {
  pthread_atfork(nullptr, nullptr, [] { state = State(); });
}

EXPORT void run(int64 tasks, Task task, const void* context) {
  if (tasks < 2 || pthread_mutex_trylock(&state.in_use)) {  // a second caller works alone
    for (int64 i = 0; i < tasks; ++i) task(context, i, 0);
    return;
  }
  for (pthread_t id; state.started < THREADS; ++state.started)
    if (pthread_create(&id, nullptr, work, (void*)intptr_t(state.started))) break;

  state.task = task;
  state.context = context;
  STORE(state.unfinished, tasks);
  for (int thread = 0; thread < THREADS; ++thread) {
    auto& share = state.shares[thread];
    share.end = ceil_div(tasks * (thread + 1), THREADS);
    STORE(share.left, share.end - ceil_div(tasks * thread, THREADS));
  }
  pthread_mutex_lock(&state.sleep);
  ADD(state.round, 1);
  pthread_mutex_unlock(&state.sleep);
  pthread_cond_broadcast(&state.wake);

  take_tasks(0);
  while (LOAD(state.unfinished)) sched_yield();
  pthread_mutex_unlock(&state.in_use);
}

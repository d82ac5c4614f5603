#include "thread_pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace fd {
namespace {

// Longer than the Python between two steps, so a busy engine never pays for a wake-up.
constexpr auto kStayHot = std::chrono::milliseconds(3);
constexpr int kSpinsBeforeYield = 256;

void relax(int spins) {
  if (spins >= kSpinsBeforeYield) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Each thread starts on its own run of items, which keeps its memory reads in one stream, and then takes
// from the others' runs. A job waits for items, not for threads: a core lent to the HTTP process delays
// one item at most.
class Pool {
 public:
  explicit Pool(int threads) : runs_(threads) {
    for (int self = 1; self < threads; ++self) workers_.emplace_back([this, self] { serve(self); });
  }

  ~Pool() {
    stopping_ = true;
    announce();
    for (std::thread& worker : workers_) worker.join();
  }

  int threads() const { return runs_.size(); }

  void run(int items, void (*function)(const void*, int), const void* work) {
    function_ = function;
    work_ = work;
    unfinished_.store(items, std::memory_order_relaxed);
    for (uint64_t i = 0, count = threads(); i < count; ++i) {
      const uint64_t first = (items * i + count - 1) / count, end = (items * (i + 1) + count - 1) / count;
      runs_[i].range.store(end << 32 | first, std::memory_order_release);
    }
    announce();
    drain(0);
    for (int spins = 0; unfinished_.load(std::memory_order_acquire) > 0; spins += spins < kSpinsBeforeYield) {
      relax(spins);
    }
  }

 private:
  // The end and the next item share a word, so a claim is valid whichever job the claimer woke up for.
  struct alignas(128) Run {
    std::atomic<uint64_t> range{0};
  };

  void announce() {
    ++job_;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(mutex_);
      wake_.notify_all();
    }
  }

  void drain(int self) {
    int finished = 0;
    for (int i = 0; i < threads(); ++i) {
      std::atomic<uint64_t>& range = runs_[(self + i) % threads()].range;
      uint64_t seen = range.load(std::memory_order_relaxed);
      while (uint32_t(seen) < seen >> 32) {
        if (!range.compare_exchange_weak(seen, seen + 1, std::memory_order_acquire)) continue;
        function_(work_, uint32_t(seen++));
        ++finished;
      }
    }
    if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
  }

  void await_job_after(uint64_t done) {
    const auto bedtime = std::chrono::steady_clock::now() + kStayHot;
    for (int spins = 0; job_ == done; ++spins) {
      relax(spins);
      if (spins < kSpinsBeforeYield || std::chrono::steady_clock::now() < bedtime) continue;
      std::unique_lock<std::mutex> lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, [&] { return job_ != done; });
      --sleepers_;
    }
  }

  void serve(int self) {
    for (uint64_t job = job_; !stopping_; job = job_) {
      drain(self);
      await_job_after(job);
    }
  }

  std::vector<Run> runs_;
  std::vector<std::thread> workers_;
  alignas(128) std::atomic<uint64_t> job_{0};
  void (*function_)(const void*, int) = nullptr;
  const void* work_ = nullptr;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> unfinished_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// Never destroyed at exit: a forked child has no threads to join.
Pool* pool = nullptr;

}  // namespace

void set_thread_count(int threads) {
  if (pool && pool->threads() == threads) return;
  delete pool;
  pool = nullptr;
  pool = new Pool(threads);
}

void run_items(int items, void (*run)(const void*, int), const void* work) {
  if (pool && items > 1) return pool->run(items, run, work);
  for (int item = 0; item < items; ++item) run(work, item);
}

}  // namespace fd

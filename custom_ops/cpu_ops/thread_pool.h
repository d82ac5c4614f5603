// Threads that stay hot across a step and sleep when the engine is idle.
#pragma once

#include <stdint.h>

namespace fd {

// Not for two callers at once.
void set_thread_count(int threads);
void run_items(int items, void (*run)(const void* work, int item), const void* work);

// Calls work(item) for each item, on the caller and the pool. `work` must not throw.
template <class Work>
void parallel_for(int items, const Work& work) {
  run_items(items, [](const void* erased, int item) { (*static_cast<const Work*>(erased))(item); }, &work);
}

}  // namespace fd

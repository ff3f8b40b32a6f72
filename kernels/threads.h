// Threads for the CPU kernels, since TensorFlow's C API offers no pool.
#pragma once

#include <cstdint>
#include <functional>

namespace deel_style_lip {

// Runs task(0), ..., task(count - 1), starting them in order, on the caller and on at most
// `threads` - 1 helpers, which are kept for later calls. It never waits for a helper to be free, so
// calls may nest and overlap. A task's exception is thrown again here.
void ParallelFor(int64_t count, int64_t threads, const std::function<void(int64_t)>& task);

}  // namespace deel_style_lip

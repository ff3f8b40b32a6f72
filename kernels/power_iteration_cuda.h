// Batched power iteration on an NVIDIA GPU. Nothing here depends on TensorFlow, and this header
// needs none of CUDA's.
#pragma once

#include <cstddef>
#include <functional>

#include "power_iteration.h"

struct CUstream_st;  // what a cudaStream_t points to

namespace deel_style_lip {

// Returns device memory, aligned to 16 bytes, that work queued on the stream may use; or null.
using Allocate = std::function<void*(size_t bytes)>;

// Queues `iterations` >= 1 steps on each problem, whose pointers are to memory of the current
// device, and does not wait. `allocate` is called at most once. The same problems on the same model
// of GPU give the same bits. Returns null, or what went wrong.
template <typename T>
const char* PowerIterationOnGpu(const std::vector<Problem<T>>& problems, int iterations,
                                CUstream_st* stream, const Allocate& allocate);

}  // namespace deel_style_lip

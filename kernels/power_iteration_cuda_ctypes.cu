// The GPU core for ctypes, through which benchmarks/gpu/power_kernel.py times it.
#include "power_iteration_cuda.h"

// Each problem is seven 64-bit numbers, the fields of Problem<float>. Returns null, or the error.
extern "C" const char* power_iteration(const deel_style_lip::Problem<float>* problems, int count,
                                       int iterations, CUstream_st* stream, void* scratch,
                                       size_t scratch_bytes) {
  return deel_style_lip::PowerIterationOnGpu<float>(
      {problems, problems + count}, iterations, stream,
      [&](size_t bytes) { return bytes <= scratch_bytes ? scratch : nullptr; });
}

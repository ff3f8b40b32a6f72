// Enough of CUDA to run the GPU core's source on a CPU: its logic and addresses, not its timing.
// A thread is a fiber. Each warp runs as far as its next barrier before another starts, and the
// order of warps and blocks turns around with each new stream, so that a missing barrier shows.
#pragma once

#include <math.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <functional>

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define __ldg(address) (*(address))
using std::max;
using std::min;

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
inline dim3 threadIdx, blockIdx;

// AddressSanitizer would clear a stack at each switch. It is told to watch the heap only.
extern "C" [[gnu::weak]] void __asan_handle_no_return() {}

namespace emulation {

enum Stop { kShuffle, kBarrier, kEnd };
struct Fiber {
  void* place[5];
  Stop stop;
  bool started, turn;
  char stack[(16 << 10) + 64];
};
inline Fiber fibers[512], scheduler;
inline std::function<void()> kernel;
inline bool backward;

[[gnu::noinline]] inline void Jump(Fiber& to) { __builtin_longjmp(to.place, 1); }

[[gnu::noinline]] inline void Pause(Stop stop) {
  fibers[threadIdx.x].stop = stop;
  if (!__builtin_setjmp(fibers[threadIdx.x].place)) Jump(scheduler);
}

[[gnu::noinline]] inline void Resume(Fiber& fiber) {
  if (__builtin_setjmp(scheduler.place)) return;
  if (fiber.started) Jump(fiber);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack, 0, sizeof(fiber.stack)};
  makecontext(&context, [] { for (;;) kernel(), Pause(kEnd); }, 0);
  fiber.started = true;
  setcontext(&context);
}

inline void RunBlock(int threads) {
  const int warps = (threads + 31) / 32;
  for (Stop stop = kBarrier; stop != kEnd;) {
    for (int w = 0; w < warps; ++w) {
      const int first = 32 * (backward ? warps - 1 - w : w), last = min(first + 32, threads);
      do {
        for (int t = first; t < last; ++t) threadIdx.x = t, Resume(fibers[t]);
      } while ((stop = fibers[first].stop) == kShuffle);
    }
    if (std::any_of(fibers, fibers + threads, [&](Fiber& f) { return f.stop != stop; })) abort();
  }
}

}  // namespace emulation

inline void __syncthreads() { emulation::Pause(emulation::kBarrier); }

template <typename T>
T __shfl_xor_sync(unsigned, T value, int bit) {
  static T board[2][512];
  const bool turn = emulation::fibers[threadIdx.x].turn ^= true;
  board[turn][threadIdx.x] = value;
  emulation::Pause(emulation::kShuffle);
  return board[turn][threadIdx.x ^ bit];
}

using cudaError_t = int;
using cudaStream_t = struct CUstream_st*;
enum { cudaDevAttrMultiProcessorCount, cudaStreamNonBlocking, cudaMemcpyDefault };
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

template <typename... Parameters, typename... Arguments>
int cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                       Arguments... arguments) {
  const unsigned blocks = config->gridDim.x;
  emulation::kernel = [&] { kernel(arguments...); };
  for (unsigned b = 0; b < blocks; ++b) {
    blockIdx.x = emulation::backward ? blocks - 1 - b : b;
    emulation::RunBlock(config->blockDim.x);
  }
  return blocks == 0;
}

inline const char* cudaGetErrorString(int) { return "an empty launch"; }
inline int cudaGetDevice(int* device) { return *device = 0; }
inline int cudaDeviceGetAttribute(int* processors, int, int) { return *processors = 40, 0; }
inline int cudaStreamCreateWithFlags(cudaStream_t* stream, int) {
  return *stream = {}, emulation::backward ^= true, 0;
}
inline int cudaStreamSynchronize(cudaStream_t) { return 0; }
inline int cudaStreamDestroy(cudaStream_t) { return 0; }
inline int cudaMalloc(void** p, size_t bytes) { return *p = memset(malloc(bytes), 255, bytes), 0; }
inline int cudaFree(void* memory) { return free(memory), 0; }
inline int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, cudaStream_t) {
  return memcpy(to, from, bytes), 0;
}

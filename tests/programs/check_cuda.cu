// Runs the GPU core twice on all the cases in one call, and twice on each in a call of its own.
// Every array is an allocation of its own, so that compute-sanitizer sees any step outside it.
// With --brief it runs fewer cases, in one call only.
#include <cuda_runtime.h>

#include <cstdlib>
#include <string>

#include "check_power.h"
#include "power_iteration_cuda.h"

using namespace deel_style_lip;

void Require(const char* error) {
  if (error) std::printf("CUDA failed: %s\n", error), std::exit(2);
}

void Require(cudaError_t error) { Require(error ? cudaGetErrorString(error) : nullptr); }

template <typename T>
void Solve(std::vector<Case<T>>& cases, int iterations, int variant) {
  cudaStream_t stream;
  Require(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  std::vector<void*> held;
  const Allocate allocate = [&](size_t bytes) {
    Require(cudaMalloc(&held.emplace_back(), bytes));
    return held.back();
  };
  auto copy = [&](T* to, const T* from, size_t count) {
    Require(cudaMemcpyAsync(to, from, count * sizeof(T), cudaMemcpyDefault, stream));
    return to;
  };
  auto upload = [&](const std::vector<T>& x) {
    if (x.empty()) return static_cast<T*>(nullptr);
    return copy(static_cast<T*>(allocate(x.size() * sizeof(T))), x.data(), x.size());
  };
  std::vector<Problem<T>> problems;
  for (auto& c : cases) {
    problems.push_back(c.On(upload(c.matrix), upload(c.start), upload(c.results)));
  }
  if (variant < 2) {
    Require(PowerIterationOnGpu(problems, iterations, stream, allocate));
  } else {
    for (auto& p : problems) Require(PowerIterationOnGpu<T>({p}, iterations, stream, allocate));
  }
  for (size_t i = 0; i < cases.size(); ++i) {
    copy(cases[i].results.data(), problems[i].sigma, cases[i].results.size());
  }
  Require(cudaStreamSynchronize(stream));
  for (void* memory : held) Require(cudaFree(memory));
  Require(cudaStreamDestroy(stream));
}

template <typename T>
bool CheckOnGpu(bool brief) {
  std::vector<std::pair<int, int>> shapes = {{0, 3},  {3, 0},     {1, 1},     {1, 37},   {37, 1},
                                             {5, 129}, {10001, 10}, {41, 2500}, {9, 17000}};
  std::vector<std::pair<int, int>> awkward = {{41, 19}, {29, 150}, {333, 300}};
  if (brief) {
    shapes.insert(shapes.end(), 20, {3, 5});  // more than one launch can deliver
    return Check(Cases<T>(shapes, awkward), 2, Solve<T>);
  }
  shapes.insert(shapes.end(), {{0, 20000}, {1, 100001}, {200001, 1}, {4099, 515}, {1001, 3001}});
  awkward.insert(awkward.end(), {{1500, 100}, {99, 2500}, {21, 17000}});
  // Either side of each width at which the threads are arranged anew, in one block and in many.
  for (int width = 4; width <= 32768; width *= 2) {
    for (int cols : {width, width + 1}) {
      shapes.insert(shapes.end(), {{5, cols}, {400000 / cols, cols}});
    }
  }
  return Check(Cases<T>(shapes, awkward), 4, Solve<T>);
}

int main(int argc, char** argv) {
  const bool brief = argc > 1 && argv[1] == std::string("--brief");
  return !(CheckOnGpu<float>(brief) & CheckOnGpu<double>(brief));
}

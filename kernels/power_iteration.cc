#include "power_iteration.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>
#include <limits>

namespace deel_style_lip {
namespace {

// Matrix entries that a thread must read to repay the cost of starting it.
constexpr int64_t kWorkPerThread = 1 << 20;
constexpr int64_t kMostChunks = 32;

// left = A * right, and sum += gain * A' * left. Four rows at a time stay in the cache
// between the two products, so the matrix is read from memory once.
template <typename T>
[[gnu::always_inline]] inline void Sweep(const T* a, int64_t rows, int64_t cols, const T* right,
                                         T gain, T* left, T* sum) {
  for (int64_t i = 0; i < rows; i += 4) {
    const int64_t count = std::min<int64_t>(4, rows - i);
    // A short last block repeats its last row, with weight zero.
    auto row = [&](int64_t k) { return a + (i + std::min(k, count - 1)) * cols; };
    const T *r0 = row(0), *r1 = row(1), *r2 = row(2), *r3 = row(3);
    T d0 = 0, d1 = 0, d2 = 0, d3 = 0;
#pragma omp simd reduction(+ : d0, d1, d2, d3)
    for (int64_t j = 0; j < cols; ++j) {
      d0 += r0[j] * right[j];
      d1 += r1[j] * right[j];
      d2 += r2[j] * right[j];
      d3 += r3[j] * right[j];
    }
    const T dots[4] = {d0, d1, d2, d3};
    T w[4] = {};
    for (int64_t k = 0; k < count; ++k) {
      left[i + k] = dots[k];
      w[k] = gain * dots[k];
    }
#pragma omp simd
    for (int64_t j = 0; j < cols; ++j) {
      sum[j] += w[0] * r0[j] + w[1] * r1[j] + w[2] * r2[j] + w[3] * r3[j];
    }
  }
}

#if defined(__x86_64__)
template <typename... Args>
[[gnu::target("avx2,fma")]] void SweepAvx2(Args... args) { Sweep(args...); }

template <typename... Args>
[[gnu::target("avx512f,fma")]] void SweepAvx512(Args... args) { Sweep(args...); }
#endif

template <typename... Args>
void SweepWith([[maybe_unused]] Simd simd, Args... args) {
#if defined(__x86_64__)
  if (simd == Simd::kAvx512) return SweepAvx512(args...);
  if (simd == Simd::kAvx2) return SweepAvx2(args...);
#endif
  Sweep(args...);
}

// TensorFlow's C API has no thread pool. Futures carry exceptions back to the caller.
template <typename Task>
void ParallelFor(int64_t count, int64_t threads, const Task& task) {
  std::atomic<int64_t> next{0};
  auto work = [&] {
    for (int64_t i; (i = next++) < count;) task(i);
  };
  std::vector<std::future<void>> helpers;
  for (int64_t t = 1; t < std::min(threads, count); ++t) {
    helpers.push_back(std::async(std::launch::async, work));
  }
  work();
  for (auto& helper : helpers) helper.get();
}

template <typename T>
T Peak(const T* x, int64_t n) {
  T peak = 0;
#pragma omp simd reduction(max : peak)
  for (int64_t i = 0; i < n; ++i) peak = std::max(peak, std::abs(x[i]));
  return peak;
}

// Scales x to unit norm, or leaves it zero, and returns the norm that it had.
template <typename T>
double Normalize(T* x, int64_t n) {
  const T peak = Peak(x, n);
  const double shrink = peak >= std::numeric_limits<T>::min() ? 1.0 / peak : 1.0;
  double squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < n; ++i) squares += (x[i] * shrink) * (x[i] * shrink);
  if (squares == 0) return 0;
  const double factor = shrink / std::sqrt(squares);
  for (int64_t i = 0; i < n; ++i) x[i] = static_cast<T>(x[i] * factor);
  return 1 / factor;
}

// Depends on the shape alone, so that the order of every sum is fixed.
template <typename T>
int64_t Chunks(const Problem<T>& p) {
  const int64_t wanted = std::min(p.rows * p.cols / kWorkPerThread, p.rows / 4);
  int64_t chunks = 1;
  while (2 * chunks <= std::min(wanted, kMostChunks)) chunks *= 2;
  return chunks;
}

template <typename T>
void Solve(const Problem<T>& p, int iterations, int threads, Simd simd) {
  const int64_t chunks = Chunks(p);
  std::vector<T> sums(chunks * p.cols);
  // Leaves gain * A'A * right, normalised, at the front of `sums` and returns its norm.
  auto multiply = [&](T gain) {
    std::fill(sums.begin(), sums.end(), T{0});
    ParallelFor(chunks, threads, [&](int64_t c) {
      const int64_t first = p.rows * c / chunks, last = p.rows * (c + 1) / chunks;
      SweepWith(simd, p.matrix + first * p.cols, last - first, p.cols,
                static_cast<const T*>(p.right), gain, p.left + first, sums.data() + c * p.cols);
    });
    for (int64_t c = 1; c < chunks; ++c) {
      for (int64_t j = 0; j < p.cols; ++j) sums[j] += sums[c * p.cols + j];
    }
    return Normalize(sums.data(), p.cols);
  };

  std::copy_n(p.start, p.cols, p.right);
  if (Normalize(p.right, p.cols) == 0) {
    for (int64_t j = 0; j < p.cols; ++j) p.right[j] = std::sin((j + 1.0) * (j + 1.0));
    Normalize(p.right, p.cols);
  }
  T gain = 1;
  double norm = 0;
  for (int step = 0; step < iterations; ++step) {
    norm = multiply(gain);
    if (gain == 1 && !(norm > 1e-20 && norm < 1e20)) {  // sigma squared may not fit in T
      const T peak = Peak(p.left, p.rows);
      if (peak >= std::numeric_limits<T>::min()) norm = multiply(gain = 1 / peak);
    }
    std::copy_n(sums.data(), p.cols, p.right);
  }
  const double length = Normalize(p.left, p.rows);
  *p.sigma = length == 0 ? 0 : static_cast<T>(norm / (gain * length));
}

}  // namespace

Simd BestSimd() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) return Simd::kAvx512;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return Simd::kAvx2;
#endif
  return Simd::kBaseline;
}

template <typename T>
void PowerIteration(const std::vector<Problem<T>>& problems, int iterations, int threads,
                    Simd simd) {
  // A large matrix is shared among the threads; the others take one thread each.
  std::vector<const Problem<T>*> small;
  int64_t work = 0;
  for (const auto& p : problems) {
    if (Chunks(p) > 1) {
      Solve(p, iterations, threads, simd);
    } else {
      small.push_back(&p);
      work += p.rows * p.cols * iterations;
    }
  }
  std::sort(small.begin(), small.end(),
            [](auto* a, auto* b) { return a->rows * a->cols > b->rows * b->cols; });
  ParallelFor(small.size(), std::min<int64_t>(threads, work / kWorkPerThread),
              [&](int64_t i) { Solve(*small[i], iterations, 1, simd); });
}

template void PowerIteration(const std::vector<Problem<float>>&, int, int, Simd);
template void PowerIteration(const std::vector<Problem<double>>&, int, int, Simd);

}  // namespace deel_style_lip

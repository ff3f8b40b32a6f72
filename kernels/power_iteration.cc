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

// The compiler's portable vector type. It may lie anywhere in an array of T.
template <typename T, int kBytes>
struct Lanes {
  typedef T Type __attribute__((vector_size(kBytes), aligned(alignof(T)), may_alias));
};

template <typename T, int kBytes>
[[gnu::always_inline]] inline T Total(const typename Lanes<T, kBytes>::Type& lanes) {
  if constexpr (kBytes == 2 * sizeof(T)) {
    return lanes[0] + lanes[1];
  } else {
    using Half = typename Lanes<T, kBytes / 2>::Type;
    const Half* halves = reinterpret_cast<const Half*>(&lanes);
    return Total<T, kBytes / 2>(halves[0] + halves[1]);
  }
}

// left = A * right, and sum += gain * A' * left, reading A from memory once. While four rows
// stream in for the first product, the four before them, still in the cache, give the second.
template <int kBytes, typename T>
[[gnu::always_inline]] inline void Sweep(const T* a, int64_t rows, int64_t cols, const T* right,
                                         T gain, T* left, T* sum) {
  using V = typename Lanes<T, kBytes>::Type;
  constexpr int64_t kLanes = kBytes / sizeof(T);
  const int64_t vectors = cols / kLanes;
  T weights[4] = {};
  for (int64_t i = 0; rows > 0 && i < rows + 4; i += 4) {
    // A row past either end stands for the nearest one, with weight zero.
    const T *next[4], *last[4];
    for (int k = 0; k < 4; ++k) {
      next[k] = a + std::min(i + k, rows - 1) * cols;
      last[k] = a + std::clamp<int64_t>(i + k - 4, 0, rows - 1) * cols;
    }
    V dots[4] = {};
    for (int64_t j = 0; j < vectors; ++j) {
      V total = reinterpret_cast<V*>(sum)[j];
      for (int k = 0; k < 4; ++k) {
        dots[k] += reinterpret_cast<const V*>(next[k])[j] * reinterpret_cast<const V*>(right)[j];
        total += reinterpret_cast<const V*>(last[k])[j] * weights[k];
      }
      reinterpret_cast<V*>(sum)[j] = total;
    }
    T dot[4];
    for (int k = 0; k < 4; ++k) dot[k] = Total<T, kBytes>(dots[k]);
    for (int64_t j = vectors * kLanes; j < cols; ++j) {
      T total = sum[j];
      for (int k = 0; k < 4; ++k) {
        dot[k] += next[k][j] * right[j];
        total += last[k][j] * weights[k];
      }
      sum[j] = total;
    }
    for (int k = 0; k < 4; ++k) {
      weights[k] = i + k < rows ? gain * (left[i + k] = dot[k]) : 0;
    }
  }
}

#if defined(__x86_64__)
template <typename... Args>
[[gnu::target("avx2,fma")]] void SweepAvx2(Args... args) { Sweep<32>(args...); }

template <typename... Args>
[[gnu::target("avx512f,fma")]] void SweepAvx512(Args... args) { Sweep<64>(args...); }
#endif

template <typename... Args>
void SweepWith([[maybe_unused]] Simd simd, Args... args) {
#if defined(__x86_64__)
  if (simd == Simd::kAvx512) return SweepAvx512(args...);
  if (simd == Simd::kAvx2) return SweepAvx2(args...);
#endif
  Sweep<16>(args...);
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
  bool backward = true;  // each pass starts with the rows that the last one left in the cache
  // Leaves gain * A'A * right, normalised, at the front of `sums` and returns its norm.
  auto multiply = [&](T gain) {
    std::fill(sums.begin(), sums.end(), T{0});
    backward = !backward;
    ParallelFor(chunks, threads, [&](int64_t turn) {
      const int64_t c = backward ? chunks - 1 - turn : turn;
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
  auto size = [](const Problem<T>& p) { return p.rows * p.cols; };
  std::vector<Problem<T>> queue = problems;
  std::sort(queue.begin(), queue.end(), [&](auto& a, auto& b) { return size(a) > size(b); });
  int64_t remaining = 0;
  for (const auto& p : queue) remaining += size(p);
  // Threads share a matrix that is more than one's fair part, and take the others whole.
  size_t first = 0;
  for (; first < queue.size(); ++first) {
    if (Chunks(queue[first]) == 1 || size(queue[first]) * threads <= remaining) break;
    Solve(queue[first], iterations, threads, simd);
    remaining -= size(queue[first]);
  }
  ParallelFor(queue.size() - first,
              std::min<int64_t>(threads, remaining * iterations / kWorkPerThread),
              [&](int64_t i) { Solve(queue[first + i], iterations, 1, simd); });
}

template void PowerIteration(const std::vector<Problem<float>>&, int, int, Simd);
template void PowerIteration(const std::vector<Problem<double>>&, int, int, Simd);

}  // namespace deel_style_lip

#include "power_iteration.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "threads.h"

namespace deel_style_lip {
namespace {

// Matrix entries that a thread must read to repay waking it, and handing it a chunk once awake.
constexpr int64_t kWorkPerThread = 1 << 20, kWorkPerChunk = 1 << 17;
constexpr int64_t kMostChunks = 32;
constexpr int kRows = 4;  // that a sweep takes at once

// The compiler's portable vector type. It may lie anywhere in an array of T.
template <typename T, int kBytes>
struct Lanes {
  typedef T Type __attribute__((vector_size(kBytes), aligned(alignof(T)), may_alias));
};

template <typename T, int kBytes>
[[gnu::always_inline]] inline T Total(const typename Lanes<T, kBytes>::Type& lanes) {
  if constexpr (kBytes == sizeof(T)) {
    return lanes[0];
  } else {
    using Half = typename Lanes<T, kBytes / 2>::Type;
    const Half* halves = reinterpret_cast<const Half*>(&lanes);
    return Total<T, kBytes / 2>(halves[0] + halves[1]);
  }
}

// left = A * right, and sum = gain * A' * left, reading A from memory once. While some rows stream
// in for the first product, those before them, still in the cache, give the second.
template <int kBytes, typename T>
[[gnu::always_inline]] inline void Sweep(const T* a, int64_t rows, int64_t cols, const T* right,
                                         T gain, T* left, T* sum) {
  using V = typename Lanes<T, kBytes>::Type;
  constexpr int64_t kLanes = kBytes / sizeof(T);
  if constexpr (kLanes > 1) {
    if (cols < kLanes) return Sweep<kBytes / 2>(a, rows, cols, right, gain, left, sum);
  }
  if (cols == 0) return (void)std::fill_n(left, rows, T{0});
  // The last vector of a row ends with it, and may overlap the one before. It stays in registers.
  const int64_t tail = cols - kLanes, body = (cols - 1) / kLanes * kLanes;
  V tail_right = *reinterpret_cast<const V*>(right + tail), tail_sum = {};
  for (int64_t j = tail; j < body; ++j) tail_right[j - tail] = 0;
  std::fill_n(sum, body, T{0});
  T weights[kRows] = {};
  const T *next[kRows], *last[kRows];
  std::fill_n(last, kRows, a);
  for (int64_t i = 0; rows > 0 && i < rows + kRows; i += kRows) {
    V dots[kRows];
    for (int k = 0; k < kRows; ++k) {
      next[k] = a + std::min(i + k, rows - 1) * cols;  // a row past the end has weight zero
      dots[k] = *reinterpret_cast<const V*>(next[k] + tail) * tail_right;
    }
    V part = *reinterpret_cast<const V*>(last[0] + tail) * weights[0];
    for (int k = 1; k < kRows; ++k) {
      part += *reinterpret_cast<const V*>(last[k] + tail) * weights[k];
    }
    tail_sum += part;
    const T* ahead = next[kRows - 1] + cols;  // asked for in the order in which it lies
    for (int64_t j = 0; j < body; j += kLanes) {
      V total = *reinterpret_cast<const V*>(sum + j);
      const V factor = *reinterpret_cast<const V*>(right + j);
      for (int k = 0; k < kRows; ++k) {
        __builtin_prefetch(ahead + j * kRows + k * kLanes);
        dots[k] += *reinterpret_cast<const V*>(next[k] + j) * factor;
        total += *reinterpret_cast<const V*>(last[k] + j) * weights[k];
      }
      *reinterpret_cast<V*>(sum + j) = total;
    }
    for (int k = 0; k < kRows; ++k) {
      weights[k] = i + k < rows ? gain * (left[i + k] = Total<T, kBytes>(dots[k])) : 0;
      last[k] = next[k];
    }
  }
  *reinterpret_cast<V*>(sum + tail) = tail_sum;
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
  const int64_t wanted = std::min(p.rows * p.cols / kWorkPerChunk, p.rows / kRows);
  int64_t chunks = 1;
  while (2 * chunks <= std::min(wanted, kMostChunks)) chunks *= 2;
  return chunks;
}

template <typename T>
void Solve(const Problem<T>& p, int iterations, int threads, Simd simd) {
  const int64_t chunks = Chunks(p);
  const int64_t pitch = (p.cols / 32 + 1) * 32;  // no two threads write to one cache line
  std::vector<T> memory((chunks + 1) * pitch);
  T* const sums = memory.data() + -reinterpret_cast<uintptr_t>(memory.data()) % 128 / sizeof(T);
  bool backward = true;  // each pass starts with the rows that the last one left in the cache
  // Leaves gain * A'A * right, normalised, at the front of `sums` and returns its norm.
  auto multiply = [&](T gain) {
    backward = !backward;
    ParallelFor(chunks, threads, [&](int64_t turn) {
      const int64_t c = backward ? chunks - 1 - turn : turn;
      const int64_t first = p.rows * c / chunks, last = p.rows * (c + 1) / chunks;
      SweepWith(simd, p.matrix + first * p.cols, last - first, p.cols,
                static_cast<const T*>(p.right), gain, p.left + first, sums + c * pitch);
    });
    for (int64_t c = 1; c < chunks; ++c) {
      for (int64_t j = 0; j < p.cols; ++j) sums[j] += sums[c * pitch + j];
    }
    return Normalize(sums, p.cols);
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
    std::copy_n(sums, p.cols, p.right);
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

#include "fused.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "threads.h"

// One copy of a loop for each instruction set, chosen when the library is loaded.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORIZED [[gnu::target_clones("arch=x86-64-v4", "avx2", "default")]]
#else
#define VECTORIZED
#endif

namespace deel_style_lip {
namespace {

constexpr int64_t kValuesPerTask = 1 << 16;

// Runs task(first, last) over a split of `count` items that each hold `size` values.
template <typename Task>
void InParts(int64_t count, int64_t size, int threads, const Task& task) {
  const int64_t step = std::max<int64_t>(1, kValuesPerTask / std::max<int64_t>(size, 1));
  ParallelFor((count + step - 1) / step, threads,
              [&](int64_t part) { task(part * step, std::min(count, (part + 1) * step)); });
}

template <bool kSort, typename T, typename Flag>
VECTORIZED void Swap(const T* x, Flag* swapped, T* y, int64_t first, int64_t last) {
#pragma omp simd
  for (int64_t i = first; i < last; ++i) {
    const T a = x[2 * i], b = x[2 * i + 1];
    const bool swap = kSort ? a > b : swapped[i] != 0;
    if constexpr (kSort) swapped[i] = swap;
    y[2 * i] = swap ? b : a;
    y[2 * i + 1] = swap ? a : b;
  }
}

// Pools the samples from `first` to `last` into `out` or, given `dy`, writes their gradient there.
template <bool kGradient, typename T>
VECTORIZED void Pool(const Windows& w, const T* x, const T* y, const T* dy, T* out, int64_t first,
                     int64_t last) {
  const int64_t n = w.channels, line = w.sizes[2] * n, plane = w.sizes[1] * line;
  const int64_t sample = w.sizes[0] * plane, across = w.Count(2), row = across * n;
  const int64_t rows = w.Count(0) * w.Count(1), step = w.strides[2] * n;
  std::vector<T> rates(kGradient ? row : 0);
  for (int64_t r = first * rows; r < last * rows; ++r) {
    const int64_t origin = r / rows * sample + r % rows / w.Count(1) * w.strides[0] * plane +
                           r % w.Count(1) * w.strides[1] * line;
    T* sums = kGradient ? rates.data() : out + r * row;
    if (kGradient && r % rows == 0) std::fill_n(out + origin, sample, T{0});
#pragma omp simd
    for (int64_t i = 0; i < row; ++i) {
      if constexpr (kGradient) {
        const T norm = y[r * row + i], rate = dy[r * row + i] / norm;
        sums[i] = norm == 0 ? 0 : rate;
      } else {
        sums[i] = 0;
      }
    }
    for (int64_t d = 0; d < w.window[0]; ++d) {
      for (int64_t h = 0; h < w.window[1]; ++h) {
        for (int64_t k = 0; k < w.window[2]; ++k) {
          for (int64_t j = 0, at = origin + d * plane + h * line + k * n; j < row; j += n, at += step) {
#pragma omp simd
            for (int64_t c = 0; c < n; ++c) {
              if constexpr (kGradient) {
                out[at + c] += x[at + c] * sums[j + c];
              } else {
                sums[j + c] += x[at + c] * x[at + c];
              }
            }
          }
        }
      }
    }
    if constexpr (!kGradient) {
#pragma omp simd
      for (int64_t i = 0; i < row; ++i) sums[i] = std::sqrt(sums[i]);
    }
  }
}

template <bool kGradient, typename T>
void PoolAll(const Windows& w, const T* x, const T* y, const T* dy, T* out, int threads) {
  InParts(w.batch, w.sizes[0] * w.sizes[1] * w.sizes[2] * w.channels, threads,
          [&](int64_t first, int64_t last) { Pool<kGradient>(w, x, y, dy, out, first, last); });
}

}  // namespace

template <typename T>
void SortPairs(const T* x, int64_t pairs, T* y, uint8_t* swapped, int threads) {
  InParts(pairs, 2, threads, [&](int64_t a, int64_t b) { Swap<true>(x, swapped, y, a, b); });
}

template <typename T>
void SwapPairs(const T* x, const uint8_t* swapped, int64_t pairs, T* y, int threads) {
  InParts(pairs, 2, threads, [&](int64_t a, int64_t b) { Swap<false>(x, swapped, y, a, b); });
}

template <typename T>
void L2Pool(const Windows& windows, const T* x, T* y, int threads) {
  PoolAll<false, T>(windows, x, nullptr, nullptr, y, threads);
}

template <typename T>
void L2PoolGradient(const Windows& windows, const T* x, const T* y, const T* dy, T* dx,
                    int threads) {
  PoolAll<true>(windows, x, y, dy, dx, threads);
}

#define FOR_TYPE(T)                                                \
  template void SortPairs(const T*, int64_t, T*, uint8_t*, int);   \
  template void SwapPairs(const T*, const uint8_t*, int64_t, T*, int); \
  template void L2Pool(const Windows&, const T*, T*, int);         \
  template void L2PoolGradient(const Windows&, const T*, const T*, const T*, T*, int);
FOR_TYPE(float)
FOR_TYPE(double)

}  // namespace deel_style_lip

// Batched power iteration on the CPU. Nothing here depends on TensorFlow.
// Its specification is the keras.ops twin in deel_style_lip/linalg/power.py.
#pragma once

#include <cstdint>
#include <vector>

namespace deel_style_lip {

enum class Simd { kBaseline, kAvx2, kAvx512 };

// The widest instruction set that this processor runs.
Simd BestSimd();

template <typename T>
struct Problem {
  const T* matrix;  // rows x cols, row-major
  int64_t rows;
  int64_t cols;
  const T* start;  // cols; all zeros asks for the default start
  T* sigma;        // out: left' * matrix * right, at most the largest singular value
  T* left;         // out: rows, of unit norm, or zero if sigma is
  T* right;        // out: cols, likewise
};

// Runs `iterations` >= 1 steps on each problem. The results do not depend on `threads`.
template <typename T>
void PowerIteration(const std::vector<Problem<T>>& problems, int iterations, int threads,
                    Simd simd = BestSimd());

}  // namespace deel_style_lip

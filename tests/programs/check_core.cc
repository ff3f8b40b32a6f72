// Runs the core on every instruction set that this processor has, against long double.
#include <cmath>
#include <cstdio>
#include <random>

#include "power_iteration.h"

using namespace deel_style_lip;

int main() {
  std::mt19937 random(0);
  std::normal_distribution<float> normal;
  int checked = 0;
  for (auto [rows, cols] : {std::pair{0, 3}, {3, 0}, {1, 1}, {1, 37}, {37, 1}, {7, 19}, {4099, 515}}) {
    std::vector<float> a(rows * cols), start(cols, 1);
    for (float& entry : a) entry = normal(random);
    long double left_squares = 0, right_squares = 0;  // of A * start, and of A'A * start
    std::vector<long double> back(cols);
    for (int i = 0; i < rows; ++i) {
      long double dot = 0;
      for (int j = 0; j < cols; ++j) dot += a[i * cols + j];
      for (int j = 0; j < cols; ++j) back[j] += dot * a[i * cols + j];
      left_squares += dot * dot;
    }
    for (long double entry : back) right_squares += entry * entry;
    const double expected = left_squares ? std::sqrt(right_squares / left_squares) : 0;

    for (int simd = 0; simd <= static_cast<int>(BestSimd()); ++simd) {
      float sigmas[2];
      for (int threads : {1, 3}) {
        std::vector<float> left(rows), right(cols);
        PowerIteration<float>(
            {{a.data(), rows, cols, start.data(), &sigmas[threads / 2], left.data(), right.data()}},
            1, threads, static_cast<Simd>(simd));
      }
      if (sigmas[0] != sigmas[1] || !(std::abs(sigmas[0] - expected) <= 1e-5 * expected)) {
        std::printf("%dx%d, set %d: %g and %g, not %g\n", rows, cols, simd, sigmas[0], sigmas[1],
                    expected);
        return 1;
      }
      ++checked;
    }
  }
  std::printf("%d agree\n", checked);
}

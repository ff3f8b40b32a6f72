// The cases on which both cores are checked, and their answers in long double.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <limits>
#include <random>
#include <vector>

#include "power_iteration.h"

template <typename T>
struct Case {
  int64_t rows, cols;
  std::vector<T> matrix, start;
  std::vector<T> results;  // sigma, left, right

  // The problem on these vectors, or on copies of them elsewhere.
  deel_style_lip::Problem<T> On(const T* matrix, const T* start, T* results) const {
    return {matrix, rows, cols, start, results, results + 1, results + 1 + rows};
  }

  void Poison() { results.assign(1 + rows + cols, T{-7}); }

  std::vector<long double> Expected(int iterations) const {
    auto normalize = [](std::vector<long double>& x) {
      long double squares = 0;
      for (long double entry : x) squares += entry * entry;
      for (long double& entry : x) entry = squares == 0 ? 0 : entry / std::sqrt(squares);
      return std::sqrt(squares);
    };
    std::vector<long double> left(rows), right(start.begin(), start.end()), all(1);
    if (normalize(right) == 0) {
      for (int64_t j = 0; j < cols; ++j) right[j] = std::sin((j + 1.0) * (j + 1.0));
    }
    for (int step = 0; step < iterations; ++step) {
      for (int64_t i = 0; i < rows; ++i) {
        left[i] = 0;
        for (int64_t j = 0; j < cols; ++j) left[i] += matrix[i * cols + j] * right[j];
      }
      normalize(left);
      right.assign(cols, 0);
      for (int64_t i = 0; i < rows; ++i) {
        for (int64_t j = 0; j < cols; ++j) right[j] += matrix[i * cols + j] * left[i];
      }
      all[0] = normalize(right);
    }
    all.insert(all.end(), left.begin(), left.end());
    all.insert(all.end(), right.begin(), right.end());
    return all;
  }

  // The relative error of sigma or the distance between unit vectors, whichever is larger, in
  // units of T's epsilon. Where the answer is not finite, sigma must not be.
  double Error(const std::vector<long double>& expected) const {
    if (!std::isfinite(expected[0])) return std::isfinite(results[0]) ? INFINITY : 0;
    long double squares = std::pow((results[0] - expected[0]) / (expected[0] ? expected[0] : 1), 2);
    for (size_t i = 1; i < results.size(); ++i) squares += std::pow(results[i] - expected[i], 2);
    return std::isnan(squares) ? INFINITY : std::sqrt(squares) / std::numeric_limits<T>::epsilon();
  }
};

constexpr double kMostError = 80;  // 1e-5 in float

// Each shape with ordinary entries; each of `awkward` also with a zero start, and with entries that
// are zero, huge, tiny, growing from row to row, and not finite.
template <typename T>
std::vector<Case<T>> Cases(const std::vector<std::pair<int, int>>& shapes,
                           const std::vector<std::pair<int, int>>& awkward) {
  std::mt19937 random(0);
  std::uniform_real_distribution<T> uniform(-1, 1);
  const T huge = std::pow(std::numeric_limits<T>::max(), 0.8);
  std::vector<Case<T>> cases;
  auto add = [&](std::pair<int, int> shape, T scale, T start_scale) -> Case<T>& {
    Case<T>& c = cases.emplace_back(Case<T>{shape.first, shape.second, {}, {}, {}});
    for (int64_t i = 0; i < c.rows * c.cols; ++i) c.matrix.push_back(scale * uniform(random));
    for (int64_t j = 0; j < c.cols; ++j) c.start.push_back(start_scale * uniform(random));
    return c;
  };
  for (auto shape : shapes) add(shape, 1, 1);
  for (auto shape : awkward) {
    add(shape, 1, 0), add(shape, 0, 1), add(shape, huge, huge), add(shape, 1 / huge, 1 / huge);
    add(shape, 1, 1).matrix.back() = NAN;
    add(shape, 1, 1).matrix.front() = INFINITY;
    Case<T>& c = add(shape, 1, 1);
    for (int64_t i = 0; i < c.rows; ++i) {
      const T scale = std::pow(huge, T(2 * i) / c.rows - 1);
      for (int64_t j = 0; j < c.cols; ++j) c.matrix[i * c.cols + j] *= scale;
    }
  }
  return cases;
}

// Runs `solve(cases, iterations, variant)`, which fills the results, for each variant. Variants 2k
// and 2k + 1 must give the same bits.
template <typename T, typename Solve>
bool Check(std::vector<Case<T>> cases, int variants, Solve solve) {
  double worst = 0;
  bool good = true;
  for (int iterations : {1, 3}) {
    std::vector<std::vector<long double>> expected;
    for (const Case<T>& c : cases) expected.push_back(c.Expected(iterations));
    std::vector<std::vector<T>> last(cases.size());
    for (int variant = 0; variant < variants; ++variant) {
      for (Case<T>& c : cases) c.Poison();
      solve(cases, iterations, variant);
      for (size_t i = 0; i < cases.size(); ++i) {
        const Case<T>& c = cases[i];
        const double error = c.Error(expected[i]);
        const bool varies = variant % 2 && std::isfinite(expected[i][0]) && c.results != last[i];
        if (error > kMostError || varies) {
          std::printf("case %zu, %ldx%ld, %d steps, variant %d: off by %g epsilons%s\n", i, c.rows,
                      c.cols, iterations, variant, error, varies ? ", and not repeatable" : "");
          good = false;
        }
        worst = std::max(worst, error), last[i] = c.results;
      }
    }
  }
  std::printf("float%zu: %zu matrices %s, within %.1f epsilons\n", 8 * sizeof(T), cases.size(),
              good ? "agree" : "FAIL", worst);
  return good;
}

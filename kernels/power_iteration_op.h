// How the op's tensors become problems, for the CPU kernel and the GPU kernel alike.
#pragma once

#include <stdexcept>
#include <string>

#include "power_iteration.h"

namespace deel_style_lip {

constexpr char kPowerIterationOp[] = "DeelStyleLipPowerIteration";

// Checks the inputs and allocates the outputs. `call` has the methods of Call in op.h.
template <typename T, typename AnyCall>
std::vector<Problem<T>> ProblemsOf(AnyCall& call) {
  const int count = call.Inputs() / 2;
  T* sigmas = call.template Output<T>(0, {count});
  std::vector<Problem<T>> problems;
  for (int i = 0; i < count; ++i) {
    const auto matrix = call.template Input<T>(i), start = call.template Input<T>(count + i);
    if (matrix.shape.size() != 2 || start.shape.size() != 1 || start.shape[0] != matrix.shape[1]) {
      throw std::invalid_argument("matrix " + std::to_string(i) +
                                  " must be 2-D, with one entry of its start vector per column");
    }
    const int64_t rows = matrix.shape[0], cols = matrix.shape[1];
    problems.push_back({matrix.data, rows, cols, start.data, sigmas + i,
                        call.template Output<T>(1 + i, {rows}),
                        call.template Output<T>(1 + count + i, {cols})});
  }
  return problems;
}

}  // namespace deel_style_lip

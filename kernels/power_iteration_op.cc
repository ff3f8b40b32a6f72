// The TensorFlow op, and its CPU kernel.
#include "power_iteration_op.h"

#include "op.h"

namespace deel_style_lip {
namespace {

struct PowerIterationOp {
  int iterations, threads;

  static Signature Describe() {
    return {kPowerIterationOp,
            {"N: int >= 1", "iterations: int >= 1", "threads: int >= 1"},
            {"matrices: N * T", "starts: N * T"},
            {"sigmas: T", "lefts: N * T", "rights: N * T"}};
  }

  explicit PowerIterationOp(const Attributes& attributes)
      : iterations(attributes.Integer("iterations")), threads(attributes.Integer("threads")) {}

  template <typename T>
  void Run(Call& call) const {
    PowerIteration(ProblemsOf<T>(call), iterations, threads);
  }
};

[[maybe_unused]] const bool kRegistered = Register<PowerIterationOp>();

}  // namespace
}  // namespace deel_style_lip

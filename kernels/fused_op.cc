// The TensorFlow ops around pair sorting and L2 pooling.
#include "fused.h"
#include "op.h"

namespace deel_style_lip {
namespace {

using Shape = std::vector<int64_t>;

void Require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

int64_t Size(const Shape& shape) {
  uint64_t size = 1;  // an empty tensor's other sizes may overflow
  for (int64_t length : shape) size *= length;
  return size;
}

// Sorts its input's pairs or, if `kGiven`, swaps those that its second input marks.
template <bool kGiven>
struct PairsOp {
  int threads;

  static Signature Describe() {
    if (kGiven) {
      return {"DeelStyleLipSwapPairs", {"threads: int >= 1"}, {"x: T", "swapped: bool"}, {"y: T"}};
    }
    return {"DeelStyleLipSortPairs", {"threads: int >= 1"}, {"x: T"}, {"y: T", "swapped: bool"}};
  }

  explicit PairsOp(const Attributes& attributes) : threads(attributes.Integer("threads")) {}

  template <typename T>
  void Run(Call& call) const {
    const Shape shape = call.ShapeOf(0);
    Require(!shape.empty() && shape.back() % 2 == 0, "the last axis must have an even size");
    const Shape marks = {Size(shape) / 2};
    T* y = call.OutputOver<T>(0, shape);
    const T* x = call.Input<T>(0).data;
    if constexpr (kGiven) {
      const auto swapped = call.Input<uint8_t>(1);
      Require(swapped.shape == marks, "`swapped` must have one entry for each pair");
      SwapPairs(x, swapped.data, marks[0], y, threads);
    } else {
      SortPairs(x, marks[0], y, call.Output<uint8_t>(1, marks), threads);
    }
  }
};

// `geometry` is the window on each spatial axis, and then the stride on each.
template <bool kGradient>
struct L2PoolOp {
  int threads;

  static Signature Describe() {
    Signature signature{"DeelStyleLipL2Pool", {"threads: int >= 1"}, {"x: T", "geometry: int64"},
                        {"output: T"}};
    if (kGradient) {
      signature.name = "DeelStyleLipL2PoolGradient";
      signature.inputs.insert(signature.inputs.end(), {"y: T", "dy: T"});
    }
    return signature;
  }

  explicit L2PoolOp(const Attributes& attributes) : threads(attributes.Integer("threads")) {}

  template <typename T>
  void Run(Call& call) const {
    const auto x = call.Input<T>(0);
    const auto geometry = call.Input<int64_t>(1);
    const int64_t rank = static_cast<int64_t>(x.shape.size()) - 2;
    Require(rank >= 1 && rank <= 3 && geometry.shape == Shape{2 * rank},
            "it takes one to three spatial axes, with a window and a stride for each");
    Windows windows{x.shape.front(), x.shape.back(), {1, 1, 1}, {1, 1, 1}, {1, 1, 1}};
    Shape pooled = x.shape;
    for (int i = 0, axis = 3 - rank; i < rank; ++i, ++axis) {
      const int64_t size = x.shape[1 + i], window = geometry.data[i];
      const int64_t stride = geometry.data[rank + i];
      Require(window >= 1 && window <= size && stride >= 1,
              "each window must fit in the map, and each stride must be at least 1");
      windows.sizes[axis] = size, windows.window[axis] = window;
      windows.strides[axis] = std::min(stride, size);
      pooled[1 + i] = windows.Count(axis);
    }
    T* output = call.Output<T>(0, kGradient ? x.shape : pooled);
    if constexpr (kGradient) {
      const auto y = call.Input<T>(2), dy = call.Input<T>(3);
      Require(y.shape == pooled && dy.shape == pooled, "`y` and `dy` must have the pooled shape");
      if (Size(pooled)) L2PoolGradient(windows, x.data, y.data, dy.data, output, threads);
    } else if (Size(pooled)) {
      L2Pool(windows, x.data, output, threads);
    }
  }
};

[[maybe_unused]] const bool kRegistered = Register<PairsOp<false>>() && Register<PairsOp<true>>() &&
                                          Register<L2PoolOp<false>>() && Register<L2PoolOp<true>>();

}  // namespace
}  // namespace deel_style_lip

// Pair sorting and L2 pooling on the CPU, each in one pass. Nothing here depends on TensorFlow.
// Their specifications are the keras.ops twins in deel_style_lip/layers/{sorting,pooling}.py.
#pragma once

#include <array>
#include <cstdint>

namespace deel_style_lip {

// Puts each pair of adjacent values in rising order, and notes which were swapped. `y` may be `x`.
template <typename T>
void SortPairs(const T* x, int64_t pairs, T* y, uint8_t* swapped, int threads);

// Swaps the pairs that `swapped` marks, which is the gradient of the above. `y` may be `x`.
template <typename T>
void SwapPairs(const T* x, const uint8_t* swapped, int64_t pairs, T* y, int threads);

// Windows over maps of shape (batch, *sizes, channels). An axis that a map lacks has size 1.
struct Windows {
  int64_t batch, channels;
  std::array<int64_t, 3> sizes, window, strides;  // each window is at most its size

  int64_t Count(int axis) const { return (sizes[axis] - window[axis]) / strides[axis] + 1; }
};

// The L2 norm of each window.
template <typename T>
void L2Pool(const Windows& windows, const T* x, T* y, int threads);

// The gradient of the above, from that of `y`. It is 0 in a window of zeros.
template <typename T>
void L2PoolGradient(const Windows& windows, const T* x, const T* y, const T* dy, T* dx,
                    int threads);

}  // namespace deel_style_lip

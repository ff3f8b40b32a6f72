// Runs pair sorting and L2 pooling on random geometries, against plain loops in long double.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <random>
#include <vector>

#include "fused.h"

using namespace deel_style_lip;

std::mt19937 random_bits;

int64_t UpTo(int64_t most) { return 1 + random_bits() % most; }

void Require(bool condition, const char* what) {
  if (!condition) std::printf("%s is wrong\n", what), std::exit(1);
}

template <typename T>
std::vector<T> Values(int64_t count) {
  std::vector<T> values(count);  // of the exact size, for the sanitizer
  for (T& value : values) value = (UpTo(9) - 5) / T{4};
  return values;
}

template <typename T>
void CheckPairs(int64_t pairs) {
  auto x = Values<T>(2 * pairs);
  if (pairs > 2) x[0] = std::numeric_limits<T>::infinity(), x[3] = std::nan("");
  auto y = x;
  std::vector<uint8_t> swapped(pairs);
  SortPairs(y.data(), pairs, y.data(), swapped.data(), 3);
  std::vector<T> back(2 * pairs);
  SwapPairs(y.data(), swapped.data(), pairs, back.data(), 3);
  for (int64_t i = 0; i < 2 * pairs; ++i) {
    Require(i % 2 || !(y[i] > y[i + 1]), "the order");
    Require(back[i] == x[i] || (std::isnan(back[i]) && std::isnan(x[i])), "the permutation");
  }
}

template <typename T>
void CheckPooling() {
  Windows w{UpTo(12), UpTo(40), {}, {}, {}};
  int64_t pixels = w.batch, windows = w.batch;
  for (int axis = 0; axis < 3; ++axis) {
    w.sizes[axis] = UpTo(9), w.window[axis] = UpTo(w.sizes[axis]), w.strides[axis] = UpTo(4);
    pixels *= w.sizes[axis], windows *= w.Count(axis);
  }
  const auto x = Values<T>(pixels * w.channels), dy = Values<T>(windows * w.channels);
  std::vector<T> y(dy.size(), 7), dx(x.size(), 7);
  L2Pool(w, x.data(), y.data(), 3);
  L2PoolGradient(w, x.data(), y.data(), dy.data(), dx.data(), 3);

  std::vector<long double> expected(x.size());
  for (size_t out = 0; out < y.size(); ++out) {
    std::vector<int64_t> members = {static_cast<int64_t>(out) / w.channels / (windows / w.batch)};
    for (int64_t axis = 0, below = windows / w.batch; axis < 3; ++axis) {
      below /= w.Count(axis);
      const int64_t start = out / w.channels / below % w.Count(axis) * w.strides[axis];
      std::vector<int64_t> wider;
      for (int64_t member : members) {
        for (int k = 0; k < w.window[axis]; ++k) wider.push_back(member * w.sizes[axis] + start + k);
      }
      members = wider;
    }
    long double squares = 0;
    for (int64_t& i : members) i = i * w.channels + out % w.channels, squares += x[i] * x[i];
    const long double norm = std::sqrt(squares);
    Require(std::abs(y[out] - norm) <= 1e-6 * norm, "a norm");
    for (int64_t i : members) expected[i] += norm ? dy[out] * x[i] / norm : 0;
  }
  for (size_t i = 0; i < x.size(); ++i) Require(std::abs(dx[i] - expected[i]) < 1e-5, "a gradient");
}

int main() {
  for (int64_t pairs : {0, 1, 7, 33, 100003}) CheckPairs<float>(pairs), CheckPairs<double>(pairs);
  for (int i = 0; i < 40; ++i) CheckPooling<float>(), CheckPooling<double>();
  std::puts("they agree");
}

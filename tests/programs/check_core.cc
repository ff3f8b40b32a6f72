// Runs the CPU core on every instruction set that this processor has, with one thread and three.
#include "check_power.h"

using namespace deel_style_lip;

template <typename T>
bool CheckOnCpu() {
  auto cases = Cases<T>({{0, 3}, {3, 0}, {1, 1}, {1, 37}, {37, 1}, {7, 19}, {100, 10}, {45, 32},
                         {23, 64}, {31, 128}, {9, 250}, {2051, 515}},
                        {{41, 19}, {29, 150}});
  const int sets = 1 + static_cast<int>(BestSimd());
  return Check(cases, 2 * sets, [](std::vector<Case<T>>& cases, int iterations, int variant) {
    std::vector<Problem<T>> problems;
    for (auto& c : cases) {
      problems.push_back(c.On(c.matrix.data(), c.start.data(), c.results.data()));
    }
    PowerIteration(problems, iterations, variant % 2 ? 3 : 1, static_cast<Simd>(variant / 2));
  });
}

int main() { return !(CheckOnCpu<float>() && CheckOnCpu<double>()); }

// Loops that nest, overlap and throw, with helpers asleep and awake, and in a forked child.
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <thread>
#include <vector>

#include "threads.h"

using deel_style_lip::ParallelFor;

// A forked child starts threads of its own, which the sanitizer refuses by default.
extern "C" const char* __tsan_default_options() { return "die_after_fork=0:atexit_sleep_ms=0"; }

void Require(bool condition, const char* what) {
  if (!condition) std::printf("failed: %s\n", what), std::exit(1);
}

void Loops() {
  for (int round = 0; round < 200; ++round) {
    std::vector<int> runs(5 * 7);
    ParallelFor(5, 3, [&](int64_t i) { ParallelFor(7, 2, [&](int64_t j) { ++runs[7 * i + j]; }); });
    Require(runs == std::vector<int>(5 * 7, 1), "each task runs once");
    if (round % 20 == 0) usleep(500);
  }
  bool caught = false;
  try {
    ParallelFor(9, 3, [](int64_t i) { i % 2 ? throw std::runtime_error("") : usleep(200); });
  } catch (const std::runtime_error&) {
    caught = true;
  }
  Require(caught, "an exception reaches the caller");
}

int main() {
  std::thread other(Loops);
  Loops();
  other.join();
  if (fork() == 0) Loops(), _exit(0);
  int status = 1;
  wait(&status);
  Require(status == 0, "a forked child runs loops");
  std::printf("done\n");
}

#include "threads.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

namespace deel_style_lip {
namespace {

// Waking a thread takes about this long, so a shorter wait is spent spinning. Yielding instead
// would give a whole time slice away on a busy machine.
constexpr std::chrono::microseconds kPatience{50};

template <typename Ready>
void Await(std::unique_lock<std::mutex>& lock, std::condition_variable& changed, Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (!ready() && std::chrono::steady_clock::now() < deadline) continue;
  lock.lock();
  changed.wait(lock, ready);
}

struct Loop {
  Loop(int64_t count, const std::function<void(int64_t)>& task) : count(count), task(task) {}

  void Work() {
    for (int64_t i; (i = next++) < count;) {
      try {
        task(i);
      } catch (...) {
        const std::lock_guard lock(mutex);
        error = std::current_exception();
      }
      if (++done == count) {
        const std::lock_guard lock(mutex);
        finished.notify_one();
      }
    }
  }

  const int64_t count;
  const std::function<void(int64_t)>& task;  // a helper that comes late does not touch it
  std::atomic<int64_t> next{0}, done{0};
  std::exception_ptr error;
  std::mutex mutex;
  std::condition_variable finished;
};

class Pool {
 public:
  void Invite(const std::shared_ptr<Loop>& loop, int64_t wanted) {
    {
      const std::lock_guard lock(mutex_);
      for (; helpers_ < wanted; ++helpers_) std::thread(&Pool::Help, this).detach();
      invitations_.insert(invitations_.end(), wanted, loop);
      pending_ += wanted;
    }
    while (wanted--) invited_.notify_one();
  }

 private:
  void Help() {
    for (;;) {
      std::unique_lock lock(mutex_, std::defer_lock);
      Await(lock, invited_, [&] { return pending_ > 0; });
      const std::shared_ptr<Loop> loop = std::move(invitations_.front());
      invitations_.pop_front(), --pending_;
      lock.unlock();
      loop->Work();
    }
  }

  std::mutex mutex_;
  std::condition_variable invited_;
  std::deque<std::shared_ptr<Loop>> invitations_;
  std::atomic<int64_t> pending_{0};  // their number, to read without the lock
  int64_t helpers_ = 0;
};

// Never destroyed, as its helpers outlive main. A forked child has no helpers and gets a new one.
Pool& ThePool() {
  static Pool* pool = (pthread_atfork(nullptr, nullptr, [] { pool = new Pool; }), new Pool);
  return *pool;
}

}  // namespace

void ParallelFor(int64_t count, int64_t threads, const std::function<void(int64_t)>& task) {
  const int64_t helpers = std::min(threads, count) - 1;
  if (helpers < 1) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  const auto loop = std::make_shared<Loop>(count, task);
  ThePool().Invite(loop, helpers);
  loop->Work();
  std::unique_lock lock(loop->mutex, std::defer_lock);
  Await(lock, loop->finished, [&] { return loop->done == count; });
  if (loop->error) std::rethrow_exception(loop->error);
}

}  // namespace deel_style_lip

#include "threads.h"

#include <atomic>
#include <exception>
#include <memory>
#include <thread>
#include <vector>

namespace fusedops {
namespace {

// Waking a thread takes about as long as this many multiplications.
constexpr double kWorkPerThread = 1 << 20;

// What the threads of one job share. A helper may start after the job has ended, so each holds it alive.
struct Job {
  alignas(64) std::atomic<Index> started{0};
  alignas(64) std::atomic<Index> finished{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error;

  template <class Task>
  void run(const Task& task) {
    try {
      if (!failed) task();
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
    ++finished;
  }

  void wait_for(Index tasks) const {
    // A short wait is cheapest spinning. In a long one, the other thread may need this core.
    for (Index spins = 0; finished < tasks; ++spins) {
      if (spins > 20'000) std::this_thread::yield();
    }
  }

  void rethrow() const {
    if (error) std::rethrow_exception(error);
  }
};

struct LockstepJob : Job {
  struct alignas(64) Slot {
    std::atomic<Index> next_step{0};
  };
  std::vector<Slot> slots;

  explicit LockstepJob(Index count) : slots(count) {}

  bool claim(Index slot, Index step) {
    std::atomic<Index>& next_step = slots[slot].next_step;
    return next_step == step && next_step.compare_exchange_strong(step, step + 1);
  }
};

// Never throws, since the helpers that have started use a task on the caller's stack. The caller does the rest itself.
template <class Work>
void call_helpers(const Threads::Schedule& schedule, Index helpers, const Work& work) noexcept {
  try {
    for (Index helper = 0; helper < helpers; ++helper) schedule(work);
  } catch (const std::exception&) {
    return;
  }
}

}  // namespace

Threads Threads::for_work(double multiplications) const {
  const double useful = std::clamp(multiplications / kWorkPerThread, 1.0, static_cast<double>(count_));
  return {static_cast<Index>(useful), schedule_};
}

Index Threads::parts_for(Index tasks) const {
  Index parts = 1;
  while (tasks * parts * 10 < round_up(tasks * parts, count_) * 9) ++parts;  // until nine tenths of the time is used
  return parts;
}

void Threads::for_each(Index tasks, const std::function<void(Index)>& task) const {
  const auto job = std::make_shared<Job>();
  const auto work = [job, tasks, &task] {
    for (Index index = job->started++; index < tasks; index = job->started++) job->run([&] { task(index); });
  };
  call_helpers(schedule_, std::min(tasks, count_) - 1, work);
  work();
  job->wait_for(tasks);
  job->rethrow();
}

void Threads::for_parts(Index size, const std::function<void(Range)>& task) const {
  const Index parts = std::min(size, count_);
  for_each(parts, [&](Index part) { task(Range{0, size}.part(part, parts)); });
}

void Threads::in_lockstep(Index steps, Index slots, const std::function<void(Index, Index)>& task) const {
  const auto job = std::make_shared<LockstepJob>(slots);
  const auto work = [job, steps, slots, &task] {
    const Index own_slot = job->started++;
    for (Index step = job->finished / slots; step < steps; step = job->finished / slots) {
      // First its own slot, and then any whose thread has not come.
      for (Index offset = 0; offset < slots; ++offset) {
        const Index slot = (own_slot + offset) % slots;
        if (job->claim(slot, step)) job->run([&] { task(step, slot); });
      }
      job->wait_for((step + 1) * slots);
    }
  };
  call_helpers(schedule_, std::min(slots, count_) - 1, work);
  work();
  job->rethrow();
}

}  // namespace fusedops

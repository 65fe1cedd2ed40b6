// Threads for kernels that take microseconds. A decoding step runs a hundred of those in a row, and
// waking a sleeping thread costs as much as one. So helpers stay awake for a moment after a job.
#pragma once

#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

#include "common/lanes.h"

namespace t2t {

class ThreadPool {
 public:
  static constexpr int kMostThreads = 64;

  explicit ThreadPool(int threads) : threads_(std::clamp(threads, 1, kMostThreads)) {}

  // How many threads pay on work of about so many cycles.
  int Size(double cycles) const { return int(std::min<double>(threads_, 1 + cycles / 1e4)); }

  // Calls work(task) for each task, in no fixed order and on no fixed thread.
  template <typename Work>
  void ForEach(int64_t tasks, double cycles, const Work& work) const {
    const int size = int(std::min<int64_t>(Size(cycles), tasks));
    if (size > 1) {
      Job job(tasks, size, &work, [](const void* w, int64_t task) { (*(const Work*)w)(task); });
      if (Helpers::Get().Run(job)) return;
    }
    for (int64_t task = 0; task < tasks; ++task) work(task);
  }

  // Rows go in parts that depend on the sizes alone, so a sum by parts is the same on any threads.
  static int64_t PartSize(const Matrix& x) {
    return std::max(CeilDiv(x.rows, 2 * kMostThreads), CeilDiv(8192, x.columns + 1));
  }
  static int64_t Parts(const Matrix& x) { return CeilDiv(x.rows, PartSize(x)); }

  // Calls work(row, part) for each row of x.
  template <typename Work>
  void ForEachRow(const Matrix& x, const Work& work) const {
    const int64_t size = PartSize(x);
    ForEach(Parts(x), 0.5 * x.rows * x.columns, [&](int64_t part) {
      const int64_t end = std::min(x.rows, (part + 1) * size);
      for (int64_t row = part * size; row < end; ++row) work(row, part);
    });
  }

  // Until the next job, helpers fetch this memory into the cache. It need not be valid.
  static void FetchMeanwhile(const void* start, int64_t bytes) {
    Helpers::Get().Hint(start, bytes);
  }

 private:
  // Each thread starts on a share of its own, so the next kernel finds those rows in its cache.
  // Then it takes what is left of the others', so nobody waits for a thread that came late.
  struct Job {
    Job(int64_t tasks, int size, const void* work, void (*call)(const void*, int64_t))
        : tasks(tasks), size(size), work(work), call(call) {
      for (int i = 0; i < size; ++i) shares[i].next.store(Start(i), std::memory_order_relaxed);
      std::fegetenv(&environment);
    }

    int64_t Start(int share) const { return tasks * share / size; }

    void Work(int thread) try {
      for (int i = 0; i < size; ++i) {
        const int share = (thread + i) % size;
        const int64_t end = Start(share + 1);
        for (int64_t task; (task = shares[share].next++) < end;) call(work, task);
      }
    } catch (...) {
      if (!has_failed.exchange(true)) failure = std::current_exception();
    }

    const int64_t tasks;
    const int size;
    const void* work;
    void (*call)(const void*, int64_t);
    std::fenv_t environment;  // All must treat denormal numbers as the caller does.
    std::atomic<bool> has_failed{false};
    std::exception_ptr failure;
    struct alignas(64) {
      std::atomic<int64_t> next;
    } shares[kMostThreads];
  };

  class Helpers {
   public:
    static Helpers& Get() {
      static Helpers* const helpers = new Helpers;  // Its threads outlive static destructors.
      return *helpers;
    }

    // False if they are busy with another caller's job.
    bool Run(Job& job) {
      const std::unique_lock<std::mutex> turn(turn_, std::try_to_lock);
      if (!turn) return false;
      for (; started_ < job.size - 1; ++started_) {
        std::thread(&Helpers::Serve, this, started_ + 1).detach();
      }
      job_ = &job;
      ++posted_;
      if (asleep_) {
        const std::lock_guard<std::mutex> lock(sleep_);
        wake_.notify_all();
      }
      job.Work(0);
      job_ = nullptr;
      for (int turns = 0; working_; ++turns) Pause(turns);
      if (job.failure) std::rethrow_exception(job.failure);
      return true;
    }

    void Hint(const void* start, int64_t bytes) {
      hinted_bytes_.store(bytes, std::memory_order_relaxed);
      hinted_.store((const char*)start, std::memory_order_release);
    }

   private:
    static constexpr std::chrono::microseconds kAwake{300};

    // After a microsecond or two it offers the core to other threads.
    static void Pause(int turns) {
      if (turns % 64 == 63) std::this_thread::yield();
#ifdef __SSE2__
      _mm_pause();
#endif
    }

    void Serve(int thread) {
      const char* fetching = nullptr;
      int64_t bytes = 0, fetched = 0;
      for (uint64_t seen = 0;;) {
        const auto bedtime = std::chrono::steady_clock::now() + kAwake;
        for (int turns = 1; posted_ == seen; ++turns) {
          if (const char* const hinted = hinted_; hinted != fetching) {
            fetching = hinted, bytes = hinted_bytes_, fetched = 0;
          }
          if (fetched < bytes) {  // It starts where its own share will.
            const int64_t first = (bytes * thread / (started_ + 1) + fetched) % bytes;
            for (int i = 0; i < 512; i += 64) __builtin_prefetch(fetching + first + i, 0, 2);
            fetched += 512;
            continue;
          }
          Pause(turns);
          if (turns % 64 || std::chrono::steady_clock::now() < bedtime) continue;
          std::unique_lock<std::mutex> lock(sleep_);
          ++asleep_;
          wake_.wait(lock, [&] { return posted_ != seen; });
          --asleep_;
        }
        seen = posted_;
        ++working_;
        if (Job* job = job_; job && thread < job->size) {
          std::fesetenv(&job->environment);
          job->Work(thread);
        }
        --working_;
      }
    }

    std::mutex turn_, sleep_;
    std::condition_variable wake_;
    std::atomic<int> started_{0};
    std::atomic<const char*> hinted_{nullptr};
    std::atomic<int64_t> hinted_bytes_{0};
    std::atomic<Job*> job_{nullptr};
    std::atomic<uint64_t> posted_{0};
    std::atomic<int> working_{0}, asleep_{0};
  };

  int threads_;
};

}  // namespace t2t

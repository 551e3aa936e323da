// A queue of commands with a thread that runs them in order.
#ifndef MR_TESTS_SIM_STREAM_H
#define MR_TESTS_SIM_STREAM_H

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace sim {

using Command = std::function<void()>;

class Stream {
  public:
    Stream() : thread_([this] { serve(); }) {}
    Stream(const Stream &) = delete;
    Stream &operator=(const Stream &) = delete;

    // Finishes the queue first.
    ~Stream() {
        push([this] { open_ = false; });
        thread_.join();
    }

    void push(Command command) {
        std::lock_guard lock(mutex_);
        queue_.push_back(std::move(command));
        has_work_.notify_one();
    }

    bool idle() {
        std::lock_guard lock(mutex_);
        return queue_.empty();
    }

    void drain() {
        std::unique_lock lock(mutex_);
        drained_.wait(lock, [this] { return queue_.empty(); });
    }

  private:
    void serve() {
        std::unique_lock lock(mutex_);
        while (open_) {
            has_work_.wait(lock, [this] { return !queue_.empty(); });
            Command command = std::move(queue_.front());
            lock.unlock();
            command();
            lock.lock();
            queue_.pop_front();
            if (queue_.empty())
                drained_.notify_all();
        }
    }

    std::mutex mutex_;
    std::condition_variable has_work_, drained_;
    std::deque<Command> queue_; // the running command keeps its place
    bool open_ = true;
    std::thread thread_; // last, so that it starts after the rest exists
};

} // namespace sim

#endif

#include "transport/shm/shm_channel.h"

#include <sys/epoll.h>

#include "base/error.h"
#include "transport/shm/lane_reader.h"
#include "transport/shm/lane_writer.h"

namespace mixccl {
namespace {

class ShmChannel final : public Channel, Hatch, Poller::Watcher {
 public:
  ShmChannel(Poller& poller, Inbox& inbox, Fd socket)
      : poller_(poller),
        inbox_(inbox),
        socket_(std::move(socket)),
        writer_(socket_, inbox),
        reader_(socket_, inbox) {
    poller_.watch(socket_.fd(), EPOLLIN, *this);
  }
  ~ShmChannel() override { poller_.unwatch(socket_.fd()); }

  bool send(const Header& header, std::span<const Bytes> pieces, Token token) override {
    return closed_ ? token.owner == nullptr : writer_.send(header, pieces, token);
  }
  bool release(std::uint64_t loan) override { return reader_.release(loan); }
  void forget(void* owner) override { writer_.forget(owner); }

  bool poll() override {
    return guarded([&] {
      const bool wrote = writer_.poll();
      return reader_.poll() || wrote;
    });
  }
  void arm(bool on) override {
    writer_.arm(on);
    reader_.arm(on);
  }
  void tick() override { writer_.tick(); }
  bool flushed() override { return closed_ || writer_.flushed(); }

  Hatch* hatch() override { return this; }
  std::vector<LinkReport> links() const override {
    return {{"shm", "", "", writer_.bytes(), reader_.bytes()}};
  }

 private:
  bool put(const Header& header, Bytes message) override { return !closed_ && writer_.put(header, message); }
  bool has_message() const override { return reader_.has_message(); }
  const std::byte* peek(const Header& header, std::size_t size) const override {
    return reader_.peek(header, size);
  }
  void pop() override { reader_.pop(); }

  bool ready(std::uint32_t /*events*/) override {
    return guarded([&] {
      const bool news = reader_.read_notes();
      if (!socket_.ended()) return news;
      while (reader_.poll()) {
      }
      writer_.settle();
      close("its process has ended, or has closed its last communicator");
      return true;
    });
  }

  template <class Work>
  bool guarded(Work work) {
    if (closed_) return false;
    try {
      return work();
    } catch (const Error& error) {
      close(error.what());
      return true;
    }
  }

  void close(const std::string& reason) {
    closed_ = true;
    poller_.unwatch(socket_.fd());
    socket_.shut_down();
    inbox_.closed(reason);
  }

  Poller& poller_;
  Inbox& inbox_;
  SideSocket socket_;
  LaneWriter writer_;
  LaneReader reader_;
  bool closed_ = false;
};

}  // namespace

std::unique_ptr<Channel> make_shm_channel(Poller& poller, Inbox& inbox, Fd socket) {
  return std::make_unique<ShmChannel>(poller, inbox, std::move(socket));
}

}  // namespace mixccl

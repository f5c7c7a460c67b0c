#include "transport/shm/side_socket.h"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "base/error.h"

namespace mixccl {
namespace {

// A note and room for one descriptor. Notes are far smaller than a socket buffer, so none is ever split.
struct Envelope {
  explicit Envelope(SideSocket::Note& note) : data{&note, sizeof note} {}

  iovec data;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{
      .msg_iov = &data, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
};

}  // namespace

bool SideSocket::send(Note note, const Fd& file) const {
  Envelope envelope(note);
  if (file) {
    const int number = file.get();
    cmsghdr* rights = CMSG_FIRSTHDR(&envelope.message);
    rights->cmsg_len = CMSG_LEN(sizeof number);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &number, sizeof number);
  } else {
    envelope.message.msg_controllen = 0;
  }
  return sendmsg(fd(), &envelope.message, MSG_DONTWAIT | MSG_NOSIGNAL) == sizeof note;
}

std::optional<std::pair<SideSocket::Note, Fd>> SideSocket::receive() {
  Note note;
  Envelope envelope(note);
  const ssize_t size = recvmsg(fd(), &envelope.message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (size < 0 && errno == EAGAIN) return std::nullopt;
  int number = -1;
  if (const cmsghdr* rights = size > 0 ? CMSG_FIRSTHDR(&envelope.message) : nullptr) {
    std::memcpy(&number, CMSG_DATA(rights), sizeof number);
  }
  Fd file(number);
  if (size != sizeof note) {
    ended_ = true;
    return std::nullopt;
  }
  if ((envelope.message.msg_flags & MSG_CTRUNC) != 0) {
    fail(MIXCCL_SYSTEM_ERROR, "no descriptor is free for its shared memory (raise `ulimit -n`)");
  }
  return std::pair(note, std::move(file));
}

void SideSocket::shut_down() const { shutdown(fd(), SHUT_RDWR); }

}  // namespace mixccl

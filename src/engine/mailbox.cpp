#include "engine/mailbox.h"

#include <algorithm>

#include "engine/fingerprint.h"

namespace mixccl {
namespace {

bool wants(const MessageRequest& receive, int source, int tag) {
  return receive.tag == tag && (receive.peer == source || receive.peer == MIXCCL_ANY_SOURCE);
}

}  // namespace

Header Mailbox::header(Kind kind, const Key& key, const MessageRequest& request) const {
  Header result = roster_.header(kind, key.first);
  result.sequence = key.second;
  result.chunk = static_cast<std::uint32_t>(request.tag);
  result.call = {.bytes = request.bytes, .dtype = static_cast<std::uint8_t>(request.dtype)};
  return result;
}

void Mailbox::submit(MessageRequest& request) {
  if (!request.sends) return post(request);
  const Key key(request.peer, counters_[request.peer].sent++);
  sends_[key] = {&request};
  Remote& remote = roster_.reach(request.peer);
  if (end_if_gone(request)) {
    sends_.erase(key);
  } else if (remote.spend(request.bytes)) {
    hand_over(key, kEager);
  } else {
    remote.send(header(Kind::offer, key, request));
  }
}

void Mailbox::hand_over(const Key& key, std::uint8_t flags) {
  auto& entry = *sends_.find(key);
  const MessageRequest& request = *entry.second.request;
  entry.second.handed = true;
  Header letter = header(Kind::letter, key, request);
  letter.flags = flags;
  const Bytes contents(request.data, request.bytes);
  const auto detail = reinterpret_cast<std::uintptr_t>(&entry.first);
  if (roster_[key.first].remote->send(letter, {&contents, contents.empty() ? 0U : 1U},
                                      {static_cast<Sender*>(this), detail})) {
    sent(detail);
  }
}

void Mailbox::sent(std::uint64_t detail) {
  const Key key = *reinterpret_cast<const Key*>(detail);
  ledger_.finish(*sends_.extract(key).mapped().request);
}

void Mailbox::post(MessageRequest& receive) {
  const auto found = std::ranges::find_if(unmatched_, [&](Letters::iterator letter) {
    return wants(receive, letter->first.first, letter->second.tag);
  });
  if (found != unmatched_.end()) {
    const Letters::iterator letter = *found;
    unmatched_.erase(found);
    return match(letter, receive);
  }
  posted_.push_back(&receive);
  if (receive.peer != MIXCCL_ANY_SOURCE) {
    roster_.reach(receive.peer);
  } else {
    for (int peer = 0; peer < roster_.size(); ++peer) roster_.reach(peer);
  }
  if (end_if_gone(receive)) posted_.pop_back();
}

void Mailbox::deliver(Remote& from, const Fragment& fragment) {
  const Header& header = fragment.header;
  const Key key(static_cast<int>(header.source), header.sequence);
  const auto kind = static_cast<Kind>(header.kind);
  if (kind == Kind::accept || kind == Kind::decline) {
    from.dispose(fragment);
    const auto send = sends_.find(key);
    if (send == sends_.end() && roster_.gone(key.first)) return;
    if (send == sends_.end() || send->second.handed) roster_.fail_malformed(key.first);
    if (kind == Kind::accept) return hand_over(key, 0);
    MessageRequest& request = *sends_.extract(send).mapped().request;
    const std::string why = roster_.name(key.first) + " is destroying the communicator";
    return ledger_.finish(request, refuse(request, {MIXCCL_PEER_LOST, why}));
  }
  const auto [letter, is_new] = letters_.try_emplace(key);
  Incoming& incoming = letter->second;
  if (is_new) {
    incoming.tag = static_cast<int>(header.chunk);
    incoming.contents = header.call;
    incoming.offered = kind == Kind::offer;
  }
  if (kind == Kind::offer || fragment.total != incoming.contents.bytes) {
    from.dispose(fragment);
    if (kind != Kind::offer || !is_new) roster_.fail_malformed(key.first);
  } else if (incoming.receive != nullptr) {
    copy_in(incoming, fragment);
    if (!from.dispose(fragment)) roster_.fail_withdrawn(key.first);
    return finish_if_whole(letter);
  } else {
    incoming.early.add(from, fragment);
  }
  if (is_new) sort(key.first);
}

void Mailbox::sort(int source) {
  std::uint64_t& turn = counters_[source].sorted;
  for (auto letter = letters_.end(); (letter = letters_.find({source, turn})) != letters_.end();) {
    ++turn;
    const auto found = std::ranges::find_if(
        posted_, [&](const MessageRequest* receive) { return wants(*receive, source, letter->second.tag); });
    if (found == posted_.end()) {
      leave_unmatched(letter);
    } else {
      MessageRequest& receive = **found;
      posted_.erase(found);
      match(letter, receive);
    }
  }
}

void Mailbox::leave_unmatched(Letters::iterator letter) {
  if (receiving_) return unmatched_.push_back(letter);
  if (!letter->second.offered) return;
  Header answer = roster_.header(Kind::decline, letter->first.first);
  answer.sequence = letter->first.second;
  roster_[letter->first.first].remote->send(answer);
}

void Mailbox::match(Letters::iterator letter, MessageRequest& receive) {
  const int source = letter->first.first;
  Incoming& incoming = letter->second;
  incoming.receive = &receive;
  ++matched_;
  const auto dtype = static_cast<std::uint8_t>(receive.dtype);
  if (incoming.contents.bytes > receive.bytes || !copies_alike(incoming.contents.dtype, dtype)) {
    fail(MIXCCL_MISMATCH, "{} sent {} with tag {}, but {} receives {}", roster_.name(source),
         describe_amount(incoming.contents.bytes, incoming.contents.dtype), incoming.tag,
         roster_.name(roster_.rank()), describe_amount(receive.bytes, dtype));
  }
  if (incoming.offered) roster_[source].remote->send(header(Kind::accept, letter->first, receive));
  while (!incoming.early.empty()) {
    const auto parcel = incoming.early.begin();
    copy_in(incoming, parcel->fragment);
    const bool intact = parcel->from->dispose(parcel->fragment);
    incoming.early.erase(parcel);
    if (!intact) roster_.fail_withdrawn(source);
  }
  if (incoming.arrived <= incoming.contents.bytes && roster_.gone(source)) roster_.fail_gone(source);
  finish_if_whole(letter);
}

void Mailbox::copy_in(Incoming& incoming, const Fragment& fragment) {
  std::byte* to = incoming.receive->data + fragment.offset;
  if (fragment.size != 0 && to != fragment.data) {
    device_.copy(to, fragment.data, fragment.size, fragment.total >= kLeastStreamed);
  }
  incoming.arrived += weight(fragment, 1);
}

void Mailbox::finish_if_whole(Letters::iterator letter) {
  if (letter->second.arrived <= letter->second.contents.bytes) return;
  MessageRequest& receive = *letter->second.receive;
  if (receive.source != nullptr) *receive.source = letter->first.first;
  letters_.erase(letter);
  --matched_;
  ledger_.finish(receive);
}

Landing Mailbox::landing(const Fragment& fragment) {
  const auto letter = letters_.find({static_cast<int>(fragment.header.source), fragment.header.sequence});
  if (letter == letters_.end() || letter->second.receive == nullptr ||
      fragment.total != letter->second.contents.bytes) {
    return {};
  }
  return {letter->second.receive->data + fragment.offset, static_cast<Sender*>(this)};
}

void Mailbox::evict() {
  for (auto& [key, incoming] : letters_) {
    if (incoming.early.evict() >= 0) roster_.fail_withdrawn(key.first);
  }
}

bool Mailbox::end_if_gone(MessageRequest& request) {
  int peer = request.peer;
  if (peer == MIXCCL_ANY_SOURCE) {
    for (int other = 0; other < roster_.size(); ++other) {
      if (other != roster_.rank() && !roster_.gone(other)) return false;
    }
    peer = roster_.next();
  }
  if (!roster_.gone(peer)) return false;
  if (!roster_[peer].left) roster_.fail_gone(peer);
  // A spare receive is no reason to fail the collectives that this rank has yet to finish.
  ledger_.finish(request, refuse(request, roster_.why_gone(peer)));
  return true;
}

void Mailbox::check_departed() {
  for (auto receive = posted_.begin(); receive != posted_.end();) {
    receive = end_if_gone(**receive) ? posted_.erase(receive) : std::next(receive);
  }
  for (auto send = sends_.begin(); send != sends_.end();) {
    const int peer = send->first.first;
    if (send->second.handed && roster_[peer].remote->lost()) roster_.fail_gone(peer);
    send = !send->second.handed && end_if_gone(*send->second.request) ? sends_.erase(send) : std::next(send);
  }
  for (const auto& [key, incoming] : letters_) {
    if (incoming.receive != nullptr && roster_.gone(key.first)) roster_.fail_gone(key.first);
  }
}

template <class Visit>
void Mailbox::for_each_request(Visit visit) {
  for (MessageRequest* receive : posted_) visit(*receive);
  for (const auto& [key, send] : sends_) visit(*send.request);
  for (const auto& [key, incoming] : letters_) {
    if (incoming.receive != nullptr) visit(*incoming.receive);
  }
}

void Mailbox::check_age(Clock::time_point now, Milliseconds timeout) {
  for_each_request([&](MessageRequest& request) {
    const auto limit = request.expired(now, timeout);
    if (!limit) return;
    fail(MIXCCL_TIMEOUT, "timed out after {:g} s waiting for {} to {} a message with tag {}", seconds(*limit),
         request.peer == MIXCCL_ANY_SOURCE ? "any rank" : roster_.name(request.peer),
         request.sends ? "receive" : "send", request.tag);
  });
}

Status Mailbox::refuse(const MessageRequest& request, const Status& cause) const {
  return {cause.code,
          fmt::format("{} {} with tag {} on \"{}\": {}", request.sends ? "send to" : "recv from",
                      request.peer == MIXCCL_ANY_SOURCE ? "any rank" : fmt::format("rank {}", request.peer),
                      request.tag, communicator_, cause.message)};
}

void Mailbox::stop_receiving() {
  receiving_ = false;
  for (const Letters::iterator letter : std::exchange(unmatched_, {})) leave_unmatched(letter);
  for (MessageRequest* receive : std::exchange(posted_, {})) {
    ledger_.finish(*receive, refuse(*receive, {MIXCCL_ABORTED, "the communicator was destroyed"}));
  }
}

void Mailbox::abandon(const Status& cause) {
  roster_.forget(this);
  for_each_request([&](MessageRequest& request) { ledger_.finish(request, refuse(request, cause)); });
  for (auto& [key, incoming] : letters_) incoming.early.clear();
  posted_.clear();
  sends_.clear();
  unmatched_.clear();
  letters_.clear();
  matched_ = 0;
}

}  // namespace mixccl

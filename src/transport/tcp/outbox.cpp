#include "transport/tcp/outbox.h"

#include <algorithm>

namespace mixccl::tcp {
namespace {

// What an idle channel may keep for later use.
constexpr std::size_t kSpares = 40;
constexpr std::size_t kSpareCopy = 2048;

void fill(Parcel& parcel, std::span<const Bytes> pieces) {
  for (const Bytes piece : pieces) parcel.copy.insert(parcel.copy.end(), piece.begin(), piece.end());
  parcel.frame.size = parcel.copy.size();
  parcel.pieces.assign(1, parcel.copy);
}

void borrow(Parcel& parcel, Message& message, std::size_t limit) {
  // A scrap at the end is not worth a frame of its own.
  const std::uint64_t left = message.total - message.offset;
  if (left <= std::min(limit + limit / 4, kMaxFragment)) limit = left;
  while (parcel.frame.size < limit && parcel.pieces.size() < kMaxPieces) {
    Bytes& piece = message.rest[message.next];
    const std::size_t size = std::min(piece.size(), limit - parcel.frame.size);
    parcel.pieces.push_back(piece.first(size));
    parcel.frame.size += size;
    piece = piece.subspan(size);
    if (piece.empty()) ++message.next;
  }
}

}  // namespace

Messages::iterator Outbox::add(const Header& header, std::span<const Bytes> pieces, Token token) {
  if (spare_messages_.empty()) spare_messages_.emplace_back();
  const auto message = spare_messages_.begin();
  *message = {.header = header, .token = token, .rest = std::move(message->rest)};
  message->rest.clear();
  for (const Bytes piece : pieces) {
    if (!piece.empty()) message->rest.push_back(piece);
    message->total += piece.size();
  }
  queued_.splice(queued_.end(), spare_messages_, message);
  queued_bytes_ += message->total;
  return message;
}

void Outbox::add_urgent(const Header& header, std::span<const Bytes> pieces) {
  Parcel& whole = new_parcel(urgent_);
  fill(whole, pieces);
  whole.frame.header = header;
  whole.frame.total = whole.copy.size();
  if (whole.copy.size() <= kMaxFragment) return;

  for (std::size_t offset = kMaxFragment; offset < whole.copy.size(); offset += kMaxFragment) {
    Parcel& part = new_parcel(urgent_);
    part.frame = whole.frame;
    part.frame.offset = offset;
    const Bytes bytes = Bytes(whole.copy).subspan(offset, std::min(kMaxFragment, whole.copy.size() - offset));
    fill(part, {&bytes, 1});
  }
  whole.copy.resize(kMaxFragment);
  fill(whole, {});
}

void Outbox::resend(Parcels& parcels) { urgent_.splice(urgent_.begin(), parcels); }

std::uint64_t Outbox::next_bulk() const {
  if (!urgent_.empty()) return urgent_.front().bulk ? urgent_.front().frame.total : 0;
  return queued_.front().total > kSmallMessage ? queued_.front().total : 0;
}

bool Outbox::cut(std::size_t limit, Parcels& to) {
  if (!urgent_.empty()) {
    to.splice(to.end(), urgent_, urgent_.begin());
    if (to.back().frame.number != 0) return true;
    to.back().frame.number = ++last_number_;
    return false;
  }
  Message& message = queued_.front();
  Parcel& parcel = new_parcel(to);
  parcel.frame = {
      .number = ++last_number_, .total = message.total, .offset = message.offset, .header = message.header};
  parcel.bulk = message.total > kSmallMessage;
  if (parcel.bulk) {
    borrow(parcel, message, limit);
  } else {
    fill(parcel, message.rest);
  }
  parcel.message = queued_.begin();
  ++message.parcels;
  message.offset += parcel.frame.size;
  queued_bytes_ -= parcel.frame.size;
  if (message.offset == message.total) waiting_.splice(waiting_.end(), queued_, queued_.begin());
  return false;
}

void Outbox::finish_early(Parcels& parcels) {
  for (Parcel& parcel : parcels) {
    if (parcel.bulk) parcel.pieces.clear();
    settle(parcel);
  }
}

void Outbox::acknowledged(Parcels& from) {
  settle(from.front());
  if (spare_parcels_.size() < kSpares && from.front().copy.capacity() <= kSpareCopy) {
    spare_parcels_.splice(spare_parcels_.begin(), from, from.begin());
  } else {
    from.pop_front();
  }
}

bool Outbox::claim(Messages::iterator message) {
  if (!message->finished) return false;
  recycle(finished_, message);
  return true;
}

Token Outbox::take_report() {
  const Token token = finished_.front().token;
  recycle(finished_, finished_.begin());
  return token;
}

bool Outbox::holds(void* owner) const {
  const auto owned = [owner](const Message& message) { return message.token.owner == owner; };
  return std::ranges::any_of(queued_, owned) || std::ranges::any_of(waiting_, owned) ||
         std::ranges::any_of(finished_, owned);
}

void Outbox::detach(Parcels& parcels, void* owner) {
  for (Parcel& parcel : parcels) {
    if (!parcel.message || (*parcel.message)->token.owner != owner) continue;
    // It has a number and may be half written, so it must still arrive.
    if (parcel.bulk) fill(parcel, parcel.pieces);
    parcel.message.reset();
  }
}

void Outbox::drop(void* owner) {
  detach(urgent_, owner);
  const auto owned = [owner](const Message& message) { return message.token.owner == owner; };
  for (const Message& message : queued_) {
    if (owned(message)) queued_bytes_ -= message.total - message.offset;
  }
  for (Messages* stage : {&queued_, &waiting_, &finished_}) stage->remove_if(owned);
}

Parcel& Outbox::new_parcel(Parcels& to) {
  if (spare_parcels_.empty()) return to.emplace_back();
  to.splice(to.end(), spare_parcels_, spare_parcels_.begin());
  Parcel& parcel = to.back();
  parcel.frame = {};
  parcel.pieces.clear();
  parcel.copy.clear();
  parcel.bulk = false;
  return parcel;
}

void Outbox::settle(Parcel& parcel) {
  if (!parcel.message) return;
  const auto message = *parcel.message;
  parcel.message.reset();
  if (--message->parcels > 0 || message->offset < message->total) return;
  message->finished = true;
  finished_.splice(finished_.end(), waiting_, message);
}

void Outbox::recycle(Messages& from, Messages::iterator message) {
  if (spare_messages_.size() < kSpares) {
    spare_messages_.splice(spare_messages_.begin(), from, message);
  } else {
    from.erase(message);
  }
}

}  // namespace mixccl::tcp

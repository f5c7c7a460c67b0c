#include "engine/parcels.h"

namespace mixccl {

void Parcels::add(Remote& from, const Fragment& fragment) {
  if (spare_.empty()) spare_.emplace_back();
  Parcel& parcel = spare_.front();
  parcel.fragment = fragment;
  parcel.from = &from;
  if (fragment.loan == 0) from.evict(parcel.fragment, parcel.copy);
  auto place = held_.end();
  while (place != held_.begin() && std::prev(place)->fragment.header.sequence > fragment.header.sequence)
    --place;
  held_.splice(place, spare_, spare_.begin());
}

Parcels::Iterator Parcels::erase(Iterator parcel) {
  constexpr std::size_t kMostSpares = 16;
  constexpr std::size_t kLargestSpare = std::size_t{16} << 10;
  if (spare_.size() >= kMostSpares || parcel->copy.capacity() > kLargestSpare) return held_.erase(parcel);
  const auto next = std::next(parcel);
  spare_.splice(spare_.begin(), held_, parcel);
  return next;
}

int Parcels::evict() {
  int withdrawn = -1;
  for (Parcel& parcel : held_) {
    if (parcel.fragment.loan != 0 && !parcel.from->evict(parcel.fragment, parcel.copy)) {
      withdrawn = static_cast<int>(parcel.fragment.header.source);
    }
  }
  return withdrawn;
}

void Parcels::clear() {
  for (const Parcel& parcel : held_) parcel.from->dispose(parcel.fragment);
  held_.clear();
}

}  // namespace mixccl

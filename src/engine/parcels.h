#pragma once

#include <list>
#include <vector>

#include "engine/remote.h"

namespace mixccl {

// A fragment that arrived before its place was ready.
struct Parcel {
  Fragment fragment;
  Remote* from = nullptr;
  std::vector<std::byte> copy;
};

// Parcels in the order of their sequence numbers. Lent ones stay where they are until evict(), and nodes are
// recycled, so a peer that is slightly ahead costs no copy and no allocation. Under the engine's lock.
class Parcels {
 public:
  using Iterator = std::list<Parcel>::iterator;

  Iterator begin() { return held_.begin(); }
  Iterator end() { return held_.end(); }
  bool empty() const { return held_.empty(); }

  void add(Remote& from, const Fragment& fragment);
  // Drops a parcel whose fragment has been disposed of.
  Iterator erase(Iterator parcel);
  // Ends all loans. Returns the rank of a sender that has taken its bytes back, or -1.
  int evict();
  // Disposes of all.
  void clear();

 private:
  std::list<Parcel> held_;
  std::list<Parcel> spare_;
};

}  // namespace mixccl

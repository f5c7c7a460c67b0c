// Direct: data goes straight to whoever needs it. One round of p - 1 messages; of n bytes, a member sends
// n(p-1)/p in an all-gather or all-to-all, and the root n(p-1) in a broadcast.
//
// One round: an all-reduce in which every member sends the whole vector to every other, n(p-1) bytes, and
// all make the same sum.

#include "plan/pattern.h"

namespace mixccl {
namespace {

// Each member starts with its neighbour, so that they do not all send to the same one at once.
template <class ShareOf>
Route exchange(int size, int me, ShareOf share_of) {
  Route route;
  for (int shift = 1; shift < size; ++shift) {
    const int to = around(me + shift, size);
    route.push_back({true, to, {{share_of(me, to), {to}}}});
  }
  for (int shift = 1; shift < size; ++shift) {
    const int from = around(me - shift, size);
    route.push_back({false, from, {{share_of(from, me)}}});
  }
  return route;
}

template <class ShareOf>
Route from_root(int size, int me, ShareOf share_of) {
  if (me != 0) return {{false, 0, {{share_of(me)}}}};
  Route route;
  for (int to = 1; to < size; ++to) route.push_back({true, to, {{share_of(to), {to}}}});
  return route;
}

Route all_gather(int size, int me) {
  return exchange(size, me, [](int from, int) { return from; });
}

Route broadcast(int size, int me) {
  return from_root(size, me, [](int) { return 0; });
}

Route scatter(int size, int me) {
  return from_root(size, me, [](int to) { return to; });
}

Shape one_round(int size, double load, Sizes sizes, Crossing crossing) {
  return {1, size - 1, size - 1, load, load, sizes.largest, crossing};
}

Shape all_gather_shape(int size, Sizes sizes) {
  return one_round(size, (size - 1) * sizes.largest, sizes, Crossing::all_pairs);
}

Shape from_root_shape(int size, Sizes sizes) {
  return one_round(size, size * sizes.mean - sizes.smallest, sizes, Crossing::from_root);
}

}  // namespace

Route shifted_all_to_all(int size, int me) {
  return exchange(size, me, [size](int from, int to) { return std::int64_t{from} * size + to; });
}

Shape shifted_all_to_all_shape(int size, Sizes sizes) {
  return one_round(size, (size - 1) * sizes.mean, sizes, Crossing::all_pairs);
}

constinit const Pattern kDirect{
    .all_gather = {all_gather, all_gather_shape},
    .broadcast = {broadcast, from_root_shape},
    .scatter = {scatter, from_root_shape},
    .all_to_all = {shifted_all_to_all, shifted_all_to_all_shape},
    .direct = true,
};

constinit const Pattern kOneRound{
    .all_gather = {all_gather, all_gather_shape},
    .all_reduce = AllReduce::one_round,
    .barrier = false,
    .direct = true,
};

}  // namespace mixccl

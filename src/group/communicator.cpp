#include "group/communicator.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace mixccl {
namespace {

void describe_all_gather(CollectiveRequest& request, Errand errand, const void* input, void* output,
                         std::size_t bytes) {
  request.call = {.collective = Collective::all_gather, .bytes = bytes, .errand = errand};
  request.input = static_cast<const std::byte*>(input);
  request.output = static_cast<std::byte*>(output);
}

// What a rank tells the parent's other ranks in a split.
struct Entry {
  std::int32_t color;
  std::int32_t key;
  std::uint32_t handle;
  std::uint32_t reproducible;
  std::uint64_t chunk_bytes;
  std::array<char, 40> algorithm;
};

}  // namespace

Communicator::Communicator(Options options, std::shared_ptr<Engine> engine, const JobKey& key)
    : options_(std::move(options)), engine_(std::move(engine)), key_(key), handle_(engine_->reserve(key)) {}

Communicator::~Communicator() {
  if (!engine_->inherited()) engine_->close(handle_, context_, wait_limit());
}

std::unique_ptr<Communicator> Communicator::join(Options options, const Meet& meet) {
  const Settings settings = options.settings;
  auto engine = options.private_engine ? Engine::make(settings) : Engine::shared(settings);
  const Patience patience(settings.timeout, options.interrupted);
  const std::unique_ptr<Meeting> meeting = meet(settings, patience);
  std::unique_ptr<Communicator> result(new Communicator(std::move(options), engine, meeting->key()));

  const Card mine{engine->endpoint(), result->handle_, std::string(host_device().vendor()),
                  result->options_.policy()};
  std::vector<Card> cards;
  for (const std::string& text : meeting->exchange(mine.serialize())) cards.push_back(Card::parse(text));
  result->open(meeting->rank(), std::move(cards));
  return result;
}

void Communicator::open(int rank, std::vector<Card> cards) {
  require_same_policy(cards);
  rank_ = rank;
  cards_ = std::move(cards);
  const auto selector = std::make_shared<const Selector>(topology_of(cards_), options_.policy());
  Membership membership{
      .name = options_.name,
      .rank = rank,
      .key = key_,
      .scheduler = [selector, rank](const Call& call) { return selector->schedule(call, rank); },
      .timeout = options_.settings.timeout,
      .crowded = is_crowded(cards_, rank)};
  for (const Card& card : cards_) membership.members.push_back({card.endpoint, card.handle});
  context_ = &engine_->open(handle_, std::move(membership));
}

std::unique_ptr<Communicator> Communicator::split(int color, int key, Options options) {
  engine();
  const Policy policy = options.policy();
  std::unique_ptr<Communicator> child(new Communicator(std::move(options), engine_, key_));
  Entry mine{color, key, child->handle_, policy.reproducible, policy.chunk_bytes, {}};
  policy.algorithm.copy(mine.algorithm.data(), mine.algorithm.size() - 1);
  std::vector<Entry> entries(cards_.size());
  CollectiveRequest request;
  describe_all_gather(request, Errand::split, &mine, entries.data(), sizeof mine);
  run(request);
  if (color == MIXCCL_NO_COLOR) return nullptr;

  std::vector<int> ranks(cards_.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::erase_if(ranks, [&](int rank) { return entries[rank].color != color; });
  std::ranges::sort(ranks, {}, [&](int rank) { return std::pair(entries[rank].key, rank); });
  std::vector<Card> cards;
  for (const int rank : ranks) {
    Entry& entry = entries[rank];
    entry.algorithm.back() = '\0';
    cards.push_back({cards_[rank].endpoint,
                     entry.handle,
                     cards_[rank].vendor,
                     {entry.algorithm.data(), entry.chunk_bytes, entry.reproducible != 0}});
  }
  child->open(static_cast<int>(std::ranges::find(ranks, rank_) - ranks.begin()), std::move(cards));
  return child;
}

void Communicator::share_factor(double factor, CollectiveRequest& request) {
  // A factor is applied where its rank's input is reduced, so that the product is never rounded on its own.
  const auto factors = std::make_shared<std::vector<double>>(cards_.size(), factor);
  const auto gather = std::make_shared<CollectiveRequest>();
  describe_all_gather(*gather, Errand::factors, &(*factors)[rank_], factors->data(), sizeof factor);
  gather->call.in_place = true;
  gather->timeout = request.timeout;
  gather->storage = request.storage = factors;
  request.factors = factors->data();
  start(gather);
}

std::vector<LinkReport> Communicator::links(int peer) {
  std::vector<LinkReport> reports;
  engine().with_lock([&] { reports = context_->roster()[peer].remote->links(); });
  return reports;
}

void Communicator::abort() {
  engine().with_lock([&] { context_->fail({MIXCCL_ABORTED, "the communicator was aborted"}); });
}

Status Communicator::failure() {
  Status status;
  engine().with_lock([&] { status = context_->failure(); });
  return status;
}

Milliseconds Communicator::timeout() {
  Milliseconds timeout{};
  engine().with_lock([&] { timeout = context_->timeout(); });
  return timeout;
}

void Communicator::set_timeout(Milliseconds timeout) {
  engine().with_lock([&] { context_->set_timeout(timeout); });
}

void Communicator::fail_inherited() const {
  fail(MIXCCL_INVALID_ARGUMENT, "\"{}\" was made before a fork, and belongs to the parent process",
       options_.name);
}

}  // namespace mixccl

#include "group/meet/store_server.h"

#include "group/meet/service.h"
#include "transport/connect/socket.h"

namespace mixccl {

struct StoreServer::Running {
  Running(Fd listener, const JobKey& key)
      : port(Address::of_socket(listener.get()).port()),
        service(std::move(listener), {key}, meet::Lifetime::lasting) {}

  std::uint16_t port;
  meet::ServiceThread service;
};

StoreServer::StoreServer(const JobKey& key, const Settings& settings, std::uint16_t port)
    : running_(
          std::make_unique<Running>(listen_tcp(port == 0 ? settings.ports : PortRange{port, port}), key)) {}

StoreServer::~StoreServer() = default;

std::uint16_t StoreServer::port() const { return running_->port; }

bool StoreServer::in_use() const { return running_->service.in_use(); }

}  // namespace mixccl

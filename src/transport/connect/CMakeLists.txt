mixccl_layer(connect SOURCES acceptor.cpp crypto.cpp handshake.cpp job_key.cpp socket.cpp
             USES mixccl_transport mixccl_topology mixccl::sodium)

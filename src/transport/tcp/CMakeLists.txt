mixccl_layer(tcp SOURCES link.cpp outbox.cpp reader.cpp socket.cpp striping.cpp tcp_channel.cpp writer.cpp
             USES mixccl_transport)

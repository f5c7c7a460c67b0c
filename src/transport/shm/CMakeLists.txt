mixccl_layer(shm SOURCES lane_reader.cpp lane_writer.cpp mapping.cpp regions.cpp shm_channel.cpp
             side_socket.cpp USES mixccl_transport)

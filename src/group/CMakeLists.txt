add_subdirectory(meet)
mixccl_layer(group SOURCES card.cpp communicator.cpp
             USES mixccl_meet mixccl_engine mixccl_tune nlohmann_json::nlohmann_json)

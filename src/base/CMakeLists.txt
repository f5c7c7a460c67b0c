mixccl_layer(base SOURCES dtype.cpp error.cpp fd.cpp log.cpp settings.cpp text.cpp thread.cpp waiting.cpp
             USES fmt::fmt Threads::Threads)

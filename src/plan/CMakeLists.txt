mixccl_layer(plan
  SOURCES builder.cpp courier.cpp grouping.cpp planner.cpp
          algorithms/compose.cpp algorithms/direct.cpp algorithms/recursive.cpp algorithms/ring.cpp
          algorithms/tree.cpp
  USES mixccl_base)

# The stand-in for NCCL (see nccl.c). STEPWELL_NCCL_LIBRARY chooses it.
get_target_property(has_nccl_header stepwell_nccl_header INTERFACE_COMPILE_DEFINITIONS)
if(NOT has_nccl_header)
  message(STATUS "Not building the NCCL stand-in, which needs nccl.h")
  return()
endif()

add_library(standin_nccl SHARED shared_state.c nccl.c)
target_link_libraries(standin_nccl PRIVATE standin_cuda stepwell_nccl_header)

add_executable(stepwell-bench-kernel kernel.c)
target_link_libraries(stepwell-bench-kernel PRIVATE stepwell_kernels stepwell_cuda)

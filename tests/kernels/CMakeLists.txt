add_library(kernels_fixture STATIC fixture.c)
target_link_libraries(kernels_fixture PUBLIC stepwell_kernels PkgConfig::CMOCKA)

stepwell_add_test(cpu kernels_fixture Threads::Threads)
stepwell_add_test(host_limits kernels_fixture)
stepwell_add_test(rule kernels_fixture)

# The suite that every device must pass. With no argument it runs on each form of the CPU device.
stepwell_add_test(device kernels_fixture)
target_sources(device_test PRIVATE combine_cases.c measure_cases.c update_cases.c)

# Where there is a CUDA compiler, the shared maths must compile as device code.
find_program(NVCC nvcc)
if(NVCC AND NOT STEPWELL_SANITIZE)
  add_test(NAME maths_compiles_for_cuda
    COMMAND ${NVCC} -I ${PROJECT_SOURCE_DIR} -arch=sm_80 --fmad=false --ftz=true -Werror all-warnings
      --cubin -o ${CMAKE_CURRENT_BINARY_DIR}/maths.cubin ${CMAKE_CURRENT_SOURCE_DIR}/maths.cu)
endif()

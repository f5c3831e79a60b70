add_library(kernels_fixture STATIC fixture.c)
target_link_libraries(kernels_fixture PUBLIC stepwell_model PkgConfig::CMOCKA)

stepwell_add_test(blas kernels_fixture stepwell_no_cuda)
stepwell_wrap(blas_test dlopen dlsym)
stepwell_add_test(check kernels_fixture stepwell_no_cuda)
stepwell_add_test(cpu kernels_fixture stepwell_no_cuda Threads::Threads)
stepwell_add_test(host_limits kernels_fixture stepwell_no_cuda)
stepwell_add_test(record kernels_fixture stepwell_no_cuda)
stepwell_add_test(rule kernels_fixture stepwell_no_cuda)

# The suite that every device must pass. With no argument it runs on each form of the CPU device.
add_library(device_suite OBJECT
  device_test.c adjacent_cases.c checksum_cases.c combine_cases.c measure_cases.c queue_cases.c sharing_cases.c
  update_cases.c reference.c weighted_cases.c whole_cases.c whole_reference.c)
# Its matrix products would otherwise be most of the suite's time.
set_source_files_properties(whole_reference.c PROPERTIES COMPILE_OPTIONS "-O3;-fno-sanitize=all")
target_link_libraries(device_suite PUBLIC kernels_fixture)

add_executable(device_test)
target_link_libraries(device_test PRIVATE device_suite stepwell_cuda)
set_target_properties(device_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_test(NAME device COMMAND device_test)
add_test(NAME device_gpu COMMAND device_test cuda:0)
set_tests_properties(device device_gpu PROPERTIES TIMEOUT 300 SKIP_RETURN_CODE 77)

if(TARGET stepwell_cuda_standin)
  stepwell_add_test(cuda kernels_fixture stepwell_cuda_standin)
endif()

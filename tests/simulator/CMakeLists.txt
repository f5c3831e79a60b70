add_library(stepwell_simulator STATIC callers.c events.c faults.c inquirer.c network.c packet.c
  reference.c script.c servers.c state.c trainers.c vault.c world.c)
target_link_libraries(stepwell_simulator PUBLIC
  stepwell_server_core stepwell_client_core stepwell_no_cuda m)
target_compile_options(stepwell_simulator PRIVATE -ffp-contract=off)
target_link_options(stepwell_simulator INTERFACE LINKER:--wrap=map_make)

add_executable(simulate simulate.c)
target_link_libraries(simulate PRIVATE stepwell_simulator)
set_target_properties(simulate PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
set(seeds 2000)
if(STEPWELL_SANITIZE)
  set(seeds 500)
endif()
add_test(NAME simulator COMMAND simulate --seeds 1 ${seeds})
set_tests_properties(simulator PROPERTIES TIMEOUT 300)

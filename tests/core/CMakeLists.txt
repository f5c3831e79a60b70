add_library(stepwell_rig STATIC relay.c rig.c)
target_link_libraries(stepwell_rig PUBLIC stepwell_server_core stepwell_client_core PkgConfig::CMOCKA)

foreach(name round membership protocol answers agreement store team)
  stepwell_add_test(${name} stepwell_rig stepwell_no_cuda)
endforeach()
stepwell_add_test(tuner stepwell_server_core m)

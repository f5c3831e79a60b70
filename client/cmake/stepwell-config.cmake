# find_package(stepwell) gives the target stepwell::stepwell.
include(${CMAKE_CURRENT_LIST_DIR}/stepwell-targets.cmake)

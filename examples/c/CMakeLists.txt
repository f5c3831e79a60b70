# A copy of this folder builds by itself, against an installed Stepwell.
cmake_minimum_required(VERSION 3.22)
project(stepwell_example LANGUAGES C)
if(NOT TARGET stepwell::stepwell)
  find_package(stepwell REQUIRED)
endif()

add_executable(stepwell-example-mlp main.c mlp.c train.c)
target_link_libraries(stepwell-example-mlp PRIVATE stepwell::stepwell m)
